// Reads what packing.py writes. A frame is unpacked when a card first needs it.

const REMEMBERED_SELECTIONS = 24;
const loadedFrames = new Map();

function loadFrame(name) {
  if (!loadedFrames.has(name)) loadedFrames.set(name, unpack(name));
  return loadedFrames.get(name);
}

async function unpack(name) {
  const holder = document.getElementById(`frame-${name}`);
  if (!holder) return new Frame(0, []);
  const binary = atob(holder.textContent);
  const packed = new Uint8Array(binary.length);
  for (let i = 0; i < packed.length; i++) packed[i] = binary.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  let offset = 4 + new DataView(bytes.buffer).getUint32(0, true);
  const { length, columns } = JSON.parse(new TextDecoder().decode(bytes.subarray(4, offset)));
  for (const column of columns) {
    const { width, levels } = column;
    const cells = new Uint8Array(length * width);
    for (let plane = 0; plane < width; plane++) {
      for (let i = plane; i < cells.length; i += width) cells[i] = bytes[offset++];
    }
    const types = levels
      ? { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array }
      : { 4: Float32Array, 8: Float64Array };
    column.cells = new types[width](cells.buffer);
    column.levels = levels?.map((level) => level.v);
  }
  return new Frame(length, columns);
}

class Frame {
  constructor(length, columns) {
    this.columns = new Map(columns.map((column) => [column.name, column]));
    this.everything = new Uint32Array(length).map((_, i) => i);
    this.selections = new Map();
  }

  has(name) {
    return this.columns.has(name);
  }

  cell(name, row) {
    const { cells, levels } = this.columns.get(name);
    return levels ? levels[cells[row]] : cells[row];
  }

  /** The rows that match [column, value] pairs. Columns that the frame lacks are ignored. */
  where(filters) {
    filters = filters.filter(([name]) => this.has(name));
    if (!filters.length) return this.everything;
    const key = JSON.stringify(filters);
    let rows = this.selections.get(key);
    if (!rows) {
      const [name, value] = filters.at(-1);
      const { cells, levels } = this.columns.get(name);
      const code = levels.indexOf(value);
      rows = this.where(filters.slice(0, -1));
      if (code < 0 || levels.length > 1) rows = rows.filter((row) => cells[row] === code);
    }
    this.selections.delete(key);
    this.selections.set(key, rows);
    if (this.selections.size > REMEMBERED_SELECTIONS) {
      this.selections.delete(this.selections.keys().next().value);
    }
    return rows;
  }

  distinct(name, filters) {
    const { cells, levels } = this.columns.get(name);
    const seen = new Uint8Array(levels.length);
    const found = [];
    for (const row of this.where(filters)) {
      if (!seen[cells[row]]) found.push(levels[cells[row]]);
      seen[cells[row]] = 1;
    }
    return found;
  }

  /** The matching rows as objects, with null for what cannot be drawn. */
  records(filters = []) {
    const rows = this.where(filters);
    const records = Array.from(rows, () => ({}));
    for (const [name, { cells, levels }] of this.columns) {
      rows.forEach((row, i) => {
        const cell = cells[row];
        records[i][name] = levels ? levels[cell] : Number.isFinite(cell) ? cell : null;
      });
    }
    return records;
  }
}

/** The latest of `steps` at or before `step`, or else the earliest. */
function inForce(steps, step) {
  const before = steps.filter((one) => one <= step);
  return before.length ? Math.max(...before) : Math.min(...steps);
}

function nearest(options, value) {
  return options.reduce((best, one) => (Math.abs(one - value) < Math.abs(best - value) ? one : best));
}
