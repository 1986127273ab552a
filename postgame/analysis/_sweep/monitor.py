"""Runs from SB3 Monitor files, with the settings that RL Zoo keeps beside them."""

from __future__ import annotations

import json
import posixpath
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import yaml

from postgame.analysis._sweep import labels
from postgame.analysis._sweep.log import Buffer, Log, Spans, listed
from postgame.analysis._sweep.options import Fields
from postgame.analysis._sweep.sheet import Header, Sheet, decoding, find_header, read_rows
from postgame.errors import InputError
from postgame.store.spaces import Array

SUFFIX = "monitor.csv"
EVALUATIONS = "evaluations.npz"

_CONFIGS = ("args.yml", "config.yml")
_MAX_CONFIG_BYTES = 100_000
_MAX_CONFIG_VALUES = 10_000
_MAX_HEADER_LINE = 20


@dataclass(frozen=True, eq=False)
class _Episodes:
    """What one Monitor file holds."""

    values: Array
    lengths: Array
    env_id: str | None


def read_monitor(fs: Any, files: list[str], name: str, fields: Fields) -> Log:
    """One run, from the Monitor files of its environments, which lie in one folder."""
    folder = posixpath.dirname(files[0])
    config = _read_config(fs, folder, name)
    level = labels.label_of(config[labels.require(config, fields.factor, name, "config key")])
    evaluated = fields.metric == "evaluation"
    column = "r" if evaluated or fields.metric in (None, "score", "return") else fields.metric
    parts = []
    for file in files:
        with fs.open(file, "rt", encoding="utf-8-sig", newline="") as stream:
            where = posixpath.join(name, posixpath.basename(file))
            parts.append(_read_file(stream, where, column or "r", fields.decimal))
    values, spans = _read_evaluations(fs, folder, name) if evaluated else _interleave(parts)
    known = ~np.isnan(values)
    planned = _planned_steps(config)
    capacity = labels.number_of(str(config.get("buffer_size")))
    return Log(
        name=name,
        level=level,
        number=labels.number_of(level),
        block=parts[0].env_id or (str(config["env"]) if "env" in config else None),
        origin=name,
        metric=fields.metric or "score",
        values=values[known],
        seed=str(config["seed"]) if "seed" in config else None,
        spans=spans.take(known),
        has_lengths=True,
        n_empty=int((~known).sum()),
        finished=False if planned and _falls_short(parts, planned) else None,
        config=config,
        buffer=Buffer(capacity, planned) if capacity and planned else None,
    )


def _read_file(stream: IO[str], name: str, metric: str, decimal: str | None) -> _Episodes:
    with decoding(name):
        lines = list(stream)
    header = find_header(lines[:_MAX_HEADER_LINE], _is_header)
    if header is None or not _is_header(header.names):
        raise InputError(
            f"{name}, line 1: the Monitor header is missing. SB3 leaves it out under "
            "override_existing=False. If the file holds a whole run, put the line r,l,t above it."
        )
    _check_header(lines, header, name)
    r, length, time = (labels.require(header.names, key, name, "column") for key in "rlt")
    metric = r if metric == "r" else labels.require(header.names, metric, name, "column")
    sheet = read_rows(iter(lines[header.line :]), name, header, [metric, length, time], decimal)
    lengths = sheet.numbers(length)
    sheet.refuse(~(lengths >= 1) | (lengths % 1 != 0), length, "is not a number of steps")
    _check_clock(sheet, time)
    return _Episodes(sheet.numbers(metric), lengths, _env_id(lines[: header.line - 1]))


def _is_header(names: list[str]) -> bool:
    return {"r", "l", "t"} <= {name.lower() for name in names}


def _check_header(lines: list[str], header: Header, name: str) -> None:
    for number, line in enumerate(lines, 1):
        if number < header.line and line[:1] in tuple("-0123456789"):
            raise InputError(
                f"{name}, line {number}: there are episodes above the header on line "
                f"{header.line}, so two logs ran together. Split the file."
            )
        if number > header.line and ("#{" in line or line == lines[header.line - 1]):
            raise InputError(
                f"{name}, line {number}: a second header, so another run was appended to this "
                "file. Give each run a folder of its own."
            )


def _check_clock(sheet: Sheet, column: str) -> None:
    """A Monitor's time only rises, give or take a correction of the system's clock."""
    times = sheet.numbers(column)
    back = np.flatnonzero((np.diff(times) < -5) | (times[1:] < 0.5 * times[:-1]))
    if back.size:
        row = int(back[0]) + 1
        raise InputError(
            f"{sheet.at(row)}: the time goes back from {times[row - 1]:g} to {times[row]:g} "
            "seconds, so the file was appended to. If this is another run, give it a folder of "
            "its own. If it continues the same run, add the earlier time to its column t."
        )


def _env_id(preamble: list[str]) -> str | None:
    for line in preamble:
        try:
            env_id = json.loads(line.strip().removeprefix("#"))["env_id"]
        except (ValueError, KeyError, TypeError):
            continue
        return None if env_id in (None, "None") else str(env_id)
    return None


def _interleave(parts: list[_Episodes]) -> tuple[Array, Spans]:
    """Put all environments on one axis of steps. SB3 steps them in turn."""
    spans = [Spans.of_lengths(part.lengths, len(parts)) for part in parts]
    joined = Spans(*(np.concatenate([getattr(s, key) for s in spans]) for key in vars(spans[0])))
    order = np.argsort(joined.end, kind="stable")
    return np.concatenate([part.values for part in parts])[order], joined.take(order)


def _planned_steps(config: Mapping[str, object]) -> float | None:
    planned = labels.number_of(str(config.get("n_timesteps")))
    return planned if planned and planned > 0 else None


def _falls_short(parts: list[_Episodes], planned: float) -> bool:
    """Whether the logged steps miss the plan by more than the episodes that were still going."""
    logged = sum(part.lengths.sum() for part in parts)
    longest = max(part.lengths.max(initial=0) for part in parts)
    return bool(logged + len(parts) * longest < 0.9 * planned)


def _read_evaluations(fs: Any, folder: str, name: str) -> tuple[Array, Spans]:
    path = posixpath.join(folder, EVALUATIONS)
    if not fs.exists(path):
        raise InputError(f"{name} has no {EVALUATIONS}. Leave --metric out to use its episodes.")
    try:
        with fs.open(path, "rb") as stream, np.load(stream, allow_pickle=False) as stored:
            steps, results = stored["timesteps"].astype(float), stored["results"].astype(float)
        steps = np.broadcast_to(steps[:, None], results.shape)
    except (ValueError, KeyError, IndexError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{name}/{EVALUATIONS} is not as EvalCallback writes it: {error}"
        ) from error
    return np.where(np.isfinite(results), results, np.nan).ravel(), Spans.of_steps(steps.ravel())


def _read_config(fs: Any, folder: str, name: str) -> dict[str, object]:
    """The settings in the run's folder, or one below it, where RL Zoo puts them."""
    found = fs.find(folder, maxdepth=2)
    files: dict[str, dict[str, object]] = {}
    for kind in _CONFIGS:
        paths = [path for path in found if posixpath.basename(path) == kind]
        paths = [path for path in paths if posixpath.dirname(path) == folder] or paths
        wheres = [posixpath.join(name, posixpath.relpath(path, folder)) for path in paths]
        if len(paths) > 1:
            raise InputError(f"{name} has several {kind}: {listed(wheres)}. Keep one.")
        if paths:
            with fs.open(paths[0], "rt", encoding="utf-8-sig") as stream:
                files[kind] = _read_yaml(stream, wheres[0])
    if not files:
        raise InputError(
            f"{name} has Monitor files but no config.yml to give the factor's level. Put one "
            "beside them, with a line such as 'buffer_size: 10000'."
        )
    arguments = files.get("args.yml", {})
    # The hyperparameters on the command line are in config.yml too. Only n_timesteps is not.
    config = {k: v for k, v in arguments.items() if not k.startswith("hyperparams")}
    config |= files.get("config.yml", {})
    return config | ({"n_timesteps": arguments["n_timesteps"]} if _planned_steps(arguments) else {})


def _read_yaml(stream: IO[str], name: str) -> dict[str, object]:
    """Flat settings as text. RL Zoo's files name Python classes, which are never looked up."""
    try:
        text = stream.read(_MAX_CONFIG_BYTES + 1)
        if len(text) > _MAX_CONFIG_BYTES:
            raise InputError(f"{name} is over {_MAX_CONFIG_BYTES:,} bytes: too large for a config.")
        node = yaml.compose(text, yaml.BaseLoader)
        settings = _plain(node, [_MAX_CONFIG_VALUES], name) if node else {}
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{name} is not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{name} holds no settings. Write them as lines of 'key: value'.")
    return labels.flatten(settings)


def _plain(node: Any, budget: list[int], name: str) -> Any:
    budget[0] -= 1
    if budget[0] < 0:
        raise InputError(f"{name} expands to over {_MAX_CONFIG_VALUES:,} values.")
    if isinstance(node, yaml.ScalarNode):
        return node.value
    pairs: list[Any] | None
    if isinstance(node, yaml.MappingNode):
        pairs = [[_plain(part, budget, name) for part in pair] for pair in node.value]
    else:
        items = [_plain(item, budget, name) for item in node.value]
        pairs = items[0] if node.tag.endswith("collections.OrderedDict") and items else None
        if not isinstance(pairs, list) or any(len(pair) != 2 for pair in pairs):
            return items
    settings = {str(key): value for key, value in pairs}
    if len(settings) < len(pairs):
        keys = [str(key) for key, _ in pairs]
        raise InputError(f"{name} sets {max(keys, key=keys.count)!r} twice. Keep one.")
    return settings
