"""Runs from a table with a row per episode."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from itertools import chain, islice
from typing import IO

import numpy as np
import polars as pl

from postgame.analysis._sweep import labels
from postgame.analysis._sweep.log import Log, Spans, counted, listed
from postgame.analysis._sweep.options import Fields
from postgame.analysis._sweep.sheet import MAX_PREAMBLE, Sheet, decoding, find_header, read_rows
from postgame.analysis._sweep.unused import unused_settings
from postgame.errors import InputError
from postgame.store.spaces import Array

MAX_RUNS = 20_000
_MAX_OTHERS = 12
"""How many columns without a role are read, to see whether they tell runs apart."""

BLOCKS = ("game", "env_id", "env", "environment", "env_name", "task")
_METRICS = (
    *("score", "episode_score", "episodic_return", "episode_return", "return", "returns"),
    *("episode_reward", "total_reward", "reward", "rewards", "r"),
)
_RUNS = ("run", "run_id", "run_name", "seed")
_LENGTHS = ("length", "episode_length", "episodic_length", "ep_length", "ep_len", "l")
_STEPS = ("step", "global_step", "timestep", "total_timesteps")
_EPISODES = ("episode", "episodes", "episode_id", "ep")
_STATUSES = ("finished", "status", "state")
_UNFINISHED = ("crashed", "failed", "killed", "running", "unfinished")
_SUMMARIES = ("total", "totals", "grand total", "sum", "average")


@dataclass(frozen=True)
class _Roles:
    """The column that plays each part."""

    factor: str
    metric: str
    run: str | None
    seed: str | None
    block: str | None
    length: str | None
    step: str | None
    episode: str | None
    status: str | None
    others: tuple[str, ...]

    @classmethod
    def among(cls, names: list[str], fields: Fields, where: str) -> _Roles:
        def named(wanted: str | None, *words: str) -> str | None:
            if wanted is None or wanted in words:
                return None
            return labels.require(names, wanted, where, "column")

        factor = labels.require(names, fields.factor, where, "column")
        asked = [factor, named(fields.metric), named(fields.run, "row")]
        asked += [named(fields.block, "file", "none"), named(fields.length)]
        if len(set(filter(None, asked))) < sum(map(bool, asked)):
            raise InputError(f"{where}: two options name the same column. Give each its own.")
        free = [name for name in names if name and name not in asked]

        def usual(choices: tuple[str, ...]) -> str | None:
            return labels.first_of(free, choices, where)

        rest = {
            "run": asked[2] if fields.run else usual(_RUNS),
            "seed": usual(("seed",)),
            "block": asked[3] if fields.block else usual(BLOCKS),
            "length": asked[4] or usual(_LENGTHS),
            "step": usual(_STEPS),
            "episode": usual(_EPISODES),
            "status": usual(_STATUSES),
        }
        others = [name for name in free if name not in rest.values()]
        metric = asked[1] or usual(_METRICS) or (others[0] if len(others) == 1 else None)
        if metric is None:
            raise InputError(
                f"{where}: pass --metric to name the column that holds the scores. The columns "
                f"are {listed(filter(None, names))}."
            )
        spare = dict.fromkeys(name for name in others if name != metric)
        return cls(factor, metric, **rest, others=tuple(spare)[:_MAX_OTHERS])

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*astuple(self)[:-1], *self.others])))


def read_csv(stream: IO[str], name: str, fields: Fields, cautions: list[str]) -> list[Log]:
    """The runs in delimited text."""
    with decoding(name):
        first = list(islice(stream, MAX_PREAMBLE))
    header = find_header(first, lambda names: labels.find(names, fields.factor, name) is not None)
    if header is None or not any(header.names):
        raise InputError(f"{name} is empty.")
    roles = _Roles.among(header.names, fields, name)
    below = chain(first[header.line :], stream)
    with decoding(name):
        sheet = read_rows(below, name, header, roles.columns, fields.decimal)
    above = [line.split(header.separator) for line in first[: header.line - 1]]
    if any(sum(bool(cell.strip()) for cell in row) >= len(header.names) > 2 for row in above):
        cautions.append(f"{name}: the lines above the header on line {header.line} were not read.")
    return _logs(sheet, roles, fields, cautions)


def read_parquet(stream: IO[bytes], name: str, fields: Fields, cautions: list[str]) -> list[Log]:
    """The runs in a Parquet file."""
    try:
        roles = _Roles.among(list(pl.read_parquet_schema(stream)), fields, name)
        stream.seek(0)
        frame = pl.read_parquet(stream, columns=roles.columns)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{name} is not a readable Parquet file: {error}") from error
    return read_frame(frame, name, fields, cautions)


def read_frame(frame: pl.DataFrame, name: str, fields: Fields, cautions: list[str]) -> list[Log]:
    """The runs in a polars frame."""
    roles = _Roles.among(frame.columns, fields, name)
    sheet = Sheet(name, frame[roles.columns], np.arange(len(frame)) + 1, None, fields.decimal)
    return _logs(sheet, roles, fields, cautions)


def _logs(sheet: Sheet, roles: _Roles, fields: Fields, cautions: list[str]) -> list[Log]:
    sheet = _data_rows(sheet, roles, cautions)
    if not len(sheet.lines):
        raise InputError(f"{sheet.name} has no rows of data below its header.")
    numbers = _Numbers.read(sheet, roles)
    stopped = _stopped(sheet, roles)
    seeds = sheet.labels(roles.seed) if roles.seed else None
    logs, repeats = [], []
    runs = list(_runs(sheet, roles, by_row=fields.run == "row"))
    cautions += unused_settings(sheet, roles.others, runs)
    for level, block, run, rows in runs:
        ordered, repeated = numbers.order(rows)
        repeats += repeated
        values, spans = numbers.values[ordered], numbers.spans(ordered)
        known = ~np.isnan(values)
        parts = sheet.name, block, f"{roles.factor} {level}", run and f"{roles.run or 'row'} {run}"
        log = Log(
            name=", ".join(filter(None, parts)),
            level=level,
            number=labels.number_of(level, sheet.usual_mark),
            block=block or None,
            origin=sheet.name,
            metric=roles.metric,
            values=values[known],
            seed=(seeds[int(rows[0])] or None) if seeds is not None else None,
            spans=spans and spans.take(known),
            has_lengths=roles.length is not None,
            n_empty=int((~known).sum()),
            n_missed=int(known[::-1].argmax()),
            finished=None if stopped is None else not stopped[ordered[-1]],
        )
        logs.append(log)
    if repeats:
        cautions.append(
            f"{sheet.at(min(repeats))} repeats an episode of its run, as do "
            f"{counted(len(repeats) - 1, 'other row')}. All were kept. If they belong to separate "
            "runs, name the column that tells them apart with --run."
        )
    return logs


def _data_rows(sheet: Sheet, roles: _Roles, cautions: list[str]) -> Sheet:
    """Leave out, by line, the rows that are not episodes of a known run."""
    keys = [sheet.labels(key) for key in (roles.factor, roles.block, roles.run) if key]
    text = [sheet.labels(key) for key in (roles.step, roles.episode) if key] + keys
    sums = [_among(column, _SUMMARIES) for column in text if sheet.separator]
    blanks = [(column == "").to_numpy() for column in keys]
    problems = {
        "repeat the header": _among(keys[0], (labels.spelling(roles.factor),)),
        "hold totals": np.any(sums, axis=0),
        f"have no {' or '.join(column.name for column in keys)}": np.any(blanks, axis=0),
    }
    keep = np.ones(len(sheet.lines), bool)
    for problem, rows in problems.items():
        if (found := sheet.lines[rows & keep]).size:
            cautions.append(
                f"{sheet.name}: left out rows that {problem}: "
                f"{'line' if sheet.separator else 'row'} {listed(found)}."
            )
            keep &= ~rows
    return sheet if keep.all() else sheet.keep(keep)


def _among(column: pl.Series, words: tuple[str, ...]) -> Array:
    distinct = column.unique()
    found = distinct.filter(distinct.str.to_lowercase().is_in(words))
    return column.is_in(found.to_list()).to_numpy() if len(found) else np.zeros(len(column), bool)


def _stopped(sheet: Sheet, roles: _Roles) -> Array | None:
    """The rows that say that their run did not finish; None if the table says nothing of it."""
    if roles.status is None:
        return None
    cells = sheet.labels(roles.status)
    if labels.plain_name(roles.status) == "finished":
        return _among(cells, ("false", "no", "0"))
    told = _among(cells, (*_UNFINISHED, "finished")).any()
    return _among(cells, _UNFINISHED) if told else None


def _runs(sheet: Sheet, roles: _Roles, *, by_row: bool) -> Iterator[tuple[str, str, str, Array]]:
    """Each run's level, game and name, and its rows."""
    nothing = pl.repeat("", len(sheet.lines), eager=True)
    run = sheet.labels(roles.run) if roles.run else nothing
    keys = pl.DataFrame(
        {
            "level": sheet.labels(roles.factor),
            "block": sheet.labels(roles.block) if roles.block else nothing,
            "run": pl.Series(sheet.lines).cast(pl.String) if by_row else run,
        }
    )
    groups = keys.with_row_index("row").group_by(keys.columns).agg("row").sort(keys.columns)
    if len(groups) > MAX_RUNS:
        raise InputError(
            f"{sheet.name} holds {len(groups):,} runs, and at most {MAX_RUNS:,} are compared. "
            "Check that --factor and --run name the right columns."
        )
    # A cell that is spelled differently, such as "1K" among "1k", must not split its run in two.
    merged: dict[tuple[object, ...], list[int]] = {}
    for i, key in enumerate(groups.drop("row").iter_rows()):
        numbers = [labels.number_of(label, sheet.usual_mark) for label in key]
        if numbers[2] is not None and not numbers[2].is_integer():
            numbers[2] = None  # Runs 1.1 and 1.10 are two.
        same = (labels.spelling(k) if n is None else n for k, n in zip(key, numbers, strict=True))
        merged.setdefault((*same, key[2] if len(key[2]) > 9 else None), []).append(i)
    for members in merged.values():
        parts = [groups["row"][i].to_numpy() for i in members]
        level, block, name, _ = groups.row(members[int(np.argmax([len(part) for part in parts]))])
        yield level, block, name, np.sort(np.concatenate(parts))


@dataclass(frozen=True, eq=False)
class _Numbers:
    """The numeric columns of a whole table."""

    values: Array
    lengths: Array | None
    steps: Array | None
    episodes: Array | None

    @classmethod
    def read(cls, sheet: Sheet, roles: _Roles) -> _Numbers:
        values = sheet.numbers(roles.metric)

        def counts(column: str | None) -> Array | None:
            if column is None:
                return None
            numbers = sheet.numbers(column)
            sheet.refuse(numbers < 0, column, "is negative")
            sheet.refuse(np.isnan(numbers) & ~np.isnan(values), column, "is empty beside a score")
            return numbers

        return cls(values, counts(roles.length), counts(roles.step), counts(roles.episode))

    def order(self, rows: Array) -> tuple[Array, list[int]]:
        """A run's rows in order of time, and those that repeat an earlier one's episode."""
        keys = [column[rows] for column in (self.episodes, self.steps) if column is not None]
        if not keys:
            return rows, []
        order = np.lexsort(keys)
        same = np.all([np.diff(key[order]) == 0 for key in keys], axis=0)
        return rows[order], rows[order][1:][same].tolist() if self.episodes is not None else []

    def spans(self, rows: Array) -> Spans | None:
        """Where the episodes of one run lie."""
        if self.lengths is None:
            return None if self.steps is None else Spans.of_steps(np.nan_to_num(self.steps[rows]))
        lengths = np.nan_to_num(self.lengths[rows])
        if self.steps is None:
            return Spans.of_lengths(lengths)
        steps = np.nan_to_num(self.steps[rows])
        # Steps that outrun the lengths come from several environments, or from evaluations.
        if len(np.unique(steps)) < len(steps) / 2 or steps.max() > 2 * lengths.sum():
            return Spans.of_steps(steps)
        return Spans(np.maximum(steps - lengths, 0), steps, lengths)
