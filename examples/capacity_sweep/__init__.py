"""Train one agent per replay capacity and seed, for ``postgame sweep`` to compare."""
