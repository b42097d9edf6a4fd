"""Shrinks a trained model from inputs alone: a scorer and a repair step for `compress`."""

from fastsb.compression._calibrated._candidates import CalibratedCandidates
