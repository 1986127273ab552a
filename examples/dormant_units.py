"""A method of your own: the share of dormant ReLU units in each layer (Sokar et al., 2023).

postgame analyze runs/a.zarr -m examples.dormant_units:dormant_units
"""

import polars as pl


def dormant_units(policy, states, *, threshold: float = 0.025):
    """The share of units whose mean activation is under ``threshold`` times their layer's."""
    layers = policy.mean_activations(states, "relu")
    # A convolution's unit is a channel.
    means = [values.reshape(len(values), -1).mean(axis=1) for values in layers]
    shares = [float((units <= threshold * units.mean()).mean()) for units in means]
    return pl.DataFrame({"layer": [f"layer {n + 1}" for n in range(len(shares))], "share": shares})
