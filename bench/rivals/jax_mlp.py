"""A dense network around a stack in JAX, with a whole fit as one `jit` of one `scan`.

This module runs in a process of its own, which `bench.processes` holds to the stated cores. Of
several layouts that were timed, this one is the fastest or within 6% of it at each width.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

Parameters = dict[str, Any]


class Fit(NamedTuple):
    """The settings for which a fit is compiled."""

    keep_rates: tuple[float, ...]
    activates_input: bool
    epochs: int
    batches: int
    samples: int = 5
    temperature: float = 0.1
    lr: float = 0.01
    weight_decay: float = 0.05


def loss(
    parameters: Parameters, x: jax.Array, y: jax.Array, masks: jax.Array, activates_input: bool
) -> jax.Array:
    """Return the Gaussian loss under `masks` (layers, S, M). The samples share the first layer."""
    h = x @ parameters["input"][0] + parameters["input"][1]
    rows, width = h.shape
    h = (jax.nn.leaky_relu(h) if activates_input else h)[:, None]
    for (weight, bias, gain, shift), z in zip(parameters["layers"], masks, strict=True):
        features = jax.nn.leaky_relu(h.reshape(-1, width) @ weight + bias).reshape(rows, -1)
        mean = features.mean(0)
        variance = jnp.square(features).mean(0) - jnp.square(mean)
        scale = jax.lax.rsqrt(variance + 1e-5).reshape(-1, width) * gain * z
        offset = shift * z - mean.reshape(-1, width) * scale
        h = h + features.reshape(rows, -1, width) * scale + offset
    out = (h.reshape(-1, width) @ parameters["head"][0] + parameters["head"][1]).reshape(rows, -1)
    log_scale = parameters["log_scale"]
    squares = jnp.square(out - y).mean() * jnp.exp(-2 * log_scale)
    return 0.5 * (squares + math.log(2 * math.pi)) + log_scale


@functools.partial(jax.jit, static_argnums=0)
def _train(
    fit: Fit, parameters: Parameters, x: jax.Array, y: jax.Array, rows: jax.Array, seed: int
) -> jax.Array:
    steps, width = len(rows), parameters["input"][1].size
    optimizer = optax.adamw(
        optax.cosine_decay_schedule(fit.lr, steps),
        weight_decay=fit.weight_decay,
        mask=jax.tree.map(lambda value: value.ndim > 1, parameters),
    )
    logits = jax.scipy.special.logit(jnp.array(fit.keep_rates))[:, None, None]
    noise = jax.random.logistic(jax.random.key(seed), (steps, len(logits), fit.samples, width))
    masks = jax.nn.sigmoid((logits + noise) / fit.temperature)

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        parameters, moments = state
        value, gradients = jax.value_and_grad(loss)(parameters, *batch, fit.activates_input)
        updates, moments = optimizer.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), value

    start = parameters, optimizer.init(parameters)
    _, losses = jax.lax.scan(step, start, (x[rows], y[rows], masks))
    return losses[-fit.batches :].mean()


def prepare_fit(
    settings: dict[str, Any], parameters: Parameters, x: np.ndarray, y: np.ndarray
) -> Callable[[], float]:
    """Compile a `Fit`, and return a function that runs it and gives the last epoch's mean loss."""
    fit = Fit(**settings)
    batch_size = len(x) // fit.batches

    def shuffled_rows() -> np.ndarray:
        generator = np.random.default_rng(0)  # JAX's own permutations are slow on a CPU.
        orders = np.stack([generator.permutation(len(x)) for _ in range(fit.epochs)])
        return orders[:, : fit.batches * batch_size].reshape(-1, batch_size).astype(np.int32)

    train = _train.lower(fit, parameters, x, y, shuffled_rows(), 0).compile()
    return lambda: float(train(parameters, x, y, shuffled_rows(), 0))


def prepare_loss(*arguments: Any) -> Callable[[], float]:
    """Return a function that gives the `loss` of these arguments."""
    return lambda: float(jax.jit(loss, static_argnums=4)(*arguments))
