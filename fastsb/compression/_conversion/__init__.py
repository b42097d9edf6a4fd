"""`convert`: finds what a trained model could lose, and puts gates on it."""

from fastsb.compression._conversion._convert import convert
from fastsb.compression._conversion._model import ConversionReport, GatedModel
