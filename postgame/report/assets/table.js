// A sortable table of a frame's rows.

const MOST_TABLE_ROWS = 500;

function csvCell(value) {
  if (typeof value === "number") return Number.isNaN(value) ? "" : value;
  const text = typeof value === "boolean" ? String(value) : readable(value);
  // A spreadsheet would run a cell that starts like a formula.
  return `"${(/^[=+\-@\t\r]/.test(text) ? "'" : "") + text.replaceAll('"', '""')}"`;
}

class Table {
  constructor(panel, onLink) {
    this.panel = panel;
    this.onLink = onLink;
    this.node = element("div", { class: "table" });
  }

  draw(frame, filters) {
    const rows = Array.from(frame.where(filters));
    const filled = (name) => rows.some((row) => !this.isBlank(frame.cell(name, row)));
    const names = [...frame.columns.keys()].filter((n) => !this.panel.by.includes(n) && filled(n));
    Object.assign(this, { frame, rows, names });
    this.render();
  }

  isBlank(value) {
    return value === null || Number.isNaN(value);
  }

  sortBy(name) {
    this.order = { name, sign: this.order?.name === name ? -this.order.sign : 1 };
    this.render();
  }

  sorted() {
    if (!this.names.includes(this.order?.name)) return this.rows;
    const { name, sign } = this.order;
    return this.rows.toSorted((first, second) => {
      const [a, b] = [this.frame.cell(name, first), this.frame.cell(name, second)];
      if (this.isBlank(a) || this.isBlank(b)) return this.isBlank(a) - this.isBlank(b);
      if (typeof a === "number") return sign * (a - b);
      return sign * readable(a).localeCompare(readable(b), "en", { numeric: true });
    });
  }

  render() {
    const { frame, names } = this;
    const numeric = (name) => this.rows.some((row) => typeof frame.cell(name, row) === "number");
    const kinds = names.map((name) => (numeric(name) ? "number" : null));
    const headings = names.map((name, i) => {
      const sort = this.order?.name === name ? ["descending", null, "ascending"][this.order.sign + 1] : null;
      const linked = this.panel.link?.columns.includes(name);
      const heading = linked ? selectorLabel(name).toLowerCase() : name;
      const button = element("button", { onclick: () => this.sortBy(name) }, heading);
      return element("th", { class: kinds[i], "aria-sort": sort }, button);
    });
    const body = this.sorted().slice(0, MOST_TABLE_ROWS).map((row) => this.line(row, kinds));
    const head = element("thead", {}, element("tr", {}, ...headings, this.panel.link && element("th")));
    this.node.replaceChildren(element("table", {}, head, element("tbody", {}, ...body)));
    if (this.rows.length > body.length) {
      const text = `${body.length} of ${readable(this.rows.length)} rows. The CSV file has them all.`;
      this.node.append(element("p", { class: "caption" }, text));
    }
  }

  line(row, kinds) {
    const cells = this.names.map((name, i) => {
      const value = this.frame.cell(name, row);
      return element("td", { class: kinds[i] }, this.isBlank(value) ? "" : readable(value));
    });
    const { link } = this.panel;
    if (!link) return element("tr", {}, ...cells);
    const values = Object.fromEntries(link.columns.map((name) => [name, this.frame.cell(name, row)]));
    const button = element("td", { class: "number" }, element("button", { class: "link" }, "Show →"));
    const attributes = { class: "linked", onclick: () => this.onLink(values, link.panel) };
    return element("tr", attributes, ...cells, button);
  }

  save(filename) {
    const rows = this.sorted().map((row) => this.names.map((name) => this.frame.cell(name, row)));
    const text = [this.names, ...rows].map((cells) => cells.map(csvCell).join(",")).join("\r\n");
    download(`${filename}.csv`, `\ufeff${text}\r\n`, "text/csv");
  }
}
