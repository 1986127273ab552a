"""Seeded changes to JSON, of the kinds that a careless or hostile writer makes."""

import copy

ODD = [
    None,
    True,
    -1,
    0,
    1,
    7,
    2**31,
    2**63,
    10**30,
    1e308,
    0.5,
    "",
    "../x",
    [],
    {},
    [[]],
    [10**9] * 3,
]


def places(node):
    """Every container in ``node``, with each of its keys."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def mutated(document, rng):
    """A copy with one value removed, made odd, or replaced by another of the document's."""
    document = copy.deepcopy(document)
    spots = list(places(document))
    (node, key), (other, other_key) = rng.choice(spots), rng.choice(spots)
    choice = rng.random()
    if choice < 0.15:
        del node[key]
    else:
        node[key] = copy.deepcopy(rng.choice(ODD) if choice < 0.7 else other[other_key])
    return document
