// A panel on the page: it settles its selectors, filters its frames and shows what is left.

const BAR = ["run", "head", "output", "method", "step"];
const FOR_SIZE = "to keep this file small. postgame report DIR --run NAME --max-size MB brings back";

function note(text, tone) {
  return element("p", { class: `note ${tone ?? ""}` }, text);
}

class Card {
  constructor(panel, index, page) {
    Object.assign(this, { panel, index, page, chosen: {}, selectors: new Map() });
    if (panel.spec) this.figure = new Figure(panel, (x) => this.pick(x));
    if (panel.frames.includes("_table")) {
      this.table = new Table(panel, (values, target) => page.follow(values, target));
    }
    for (const part of ["chips", "controls", "notes", "listings", "remarks", "evidence"]) {
      this[part] = element("div", { class: part });
    }
    const formats = [...(this.figure ? ["png", "svg", "pdf"] : []), ...(this.table ? ["csv"] : [])];
    this.saves = element("div", { class: "saves" }, ...formats.map((f) => this.saveButton(f)));
    const heading = element("div", { class: "heading" }, element("h3", {}, panel.title), this.chips);
    const results = [this.figure?.node, this.table?.node, this.listings, this.remarks, this.evidence];
    this.body = element("div", {}, this.controls, this.notes, ...results);
    this.absent = note(`This run was left out ${FOR_SIZE} its figures.`);
    this.absent.hidden = true;
    this.node = element(
      "article",
      { class: `card waiting${panel.half ? " half" : ""}`, id: `panel-${panel.name}` },
      element("header", {}, heading, this.saves),
      panel.caption ? element("p", { class: "caption" }, panel.caption) : null,
      this.body,
      this.absent,
    );
  }

  saveButton(format) {
    const title = format === "pdf" ? "Opens the print dialog: choose Save as PDF" : null;
    return element("button", { title, onclick: () => this.save(format) }, format.toUpperCase());
  }

  async save(format) {
    await this.refresh();
    const pairs = Object.entries(this.chosen);
    const parts = [this.panel.name, ...pairs.map(([, value]) => value)];
    const filename = parts.join("-").replace(/[^\p{L}\p{N}_=+-]+/gu, "-").slice(0, 120);
    if (format === "csv") return this.table.save(filename);
    const labels = pairs.map(([name, value]) => `${name.replaceAll("_", " ")}: ${readable(value)}`);
    return this.figure.save(format, filename, this.panel.title, labels.join("  ·  "));
  }

  pick(x) {
    const { picks } = this.panel;
    const options = picks === "step" ? this.page.run.step : this.selectors.get(picks)?.options;
    if (options?.length) this.page.set({ [picks]: nearest(options, x) });
  }

  /** Hide the card where the chosen run has nothing for it. This unpacks no frame. */
  place() {
    const { runs, lostRuns } = this.panel;
    this.lost = lostRuns?.includes(this.page.state.run) ?? false;
    this.node.hidden = runs !== null && !runs.includes(this.page.state.run) && !this.lost;
  }

  /** Draw the present choice. Calls queue up, and those with nothing new to draw cost nothing. */
  refresh() {
    this.queue = (this.queue ?? Promise.resolve())
      .then(() => this.update())
      .catch((error) => {
        this.notes.replaceChildren(note(`This figure could not be drawn: ${error}`, "failed"));
        this.figure?.node.replaceChildren();
        console.error(error);
      })
      .finally(() => this.node.classList.remove("waiting"));
    return this.queue;
  }

  async update() {
    if (this.node.hidden) return;
    this.body.hidden = this.saves.hidden = this.chips.hidden = this.lost;
    this.absent.hidden = !this.lost;
    if (this.lost) return;
    const { frames: names, picks } = this.panel;
    const frames = await Promise.all(names.map((_, n) => loadFrame(`${this.index}-${n}`)));
    const remarks = await loadFrame("remarks");
    const { step } = this.page.state;
    const { filters, switches } = this.settle(frames[0]);
    this.showChips();
    this.showRemarks(remarks);
    const marked = picks === "step" && step !== undefined ? [{ step }] : [];
    const key = JSON.stringify([filters, switches, marked]);
    if (key === this.drawn) return;
    this.drawn = key;
    const { _table, _listing, _notes, ...data } = Object.fromEntries(names.map((n, i) => [n, frames[i]]));
    this.notes.replaceChildren(...(_notes?.records(filters) ?? []).map((n) => note(n.text, n.tone)));
    this.listings.replaceChildren(...(_listing?.records(filters) ?? []).map(listing));
    this.table?.draw(_table, filters);
    const datasets = Object.entries(data).map(([name, frame]) => [name, frame.records(filters)]);
    await this.figure?.draw({ checkpoint: marked, ...Object.fromEntries(datasets) }, switches);
  }

  /** Each selector takes the page's value if the rows have it, and otherwise the closest thing. */
  settle(frame) {
    const { state } = this.page;
    const [filters, switches, chosen] = [[], {}, {}];
    const decide = (name, options) => {
      const kept = [state[name], this.chosen[name]].find((value) => options.includes(value));
      chosen[name] = name === "step" ? inForce(options, state.step) : (kept ?? options[0] ?? null);
      if (!BAR.includes(name)) this.offer(name, options, chosen[name]);
      return chosen[name];
    };
    for (const name of this.panel.by.filter((column) => frame.has(column))) {
      if (name === "output" && this.panel.overlay && state.output === manifest.allOutputs) continue;
      filters.push([name, decide(name, frame.distinct(name, filters))]);
    }
    for (const [name, options] of Object.entries(this.panel.switches)) {
      switches[name] = decide(name, options);
    }
    this.chosen = chosen;
    return { filters, switches };
  }

  offer(name, options, value) {
    if (!this.selectors.has(name)) {
      this.selectors.set(name, new Selector(name, (choice) => this.page.set({ [name]: choice })));
      this.controls.append(this.selectors.get(name).node);
    }
    this.selectors.get(name).show(options, value);
  }

  /** Say what is shown, in another colour where that is not what the top bar asks for. */
  showChips() {
    const { state, run } = this.page;
    const chips = Object.entries(this.chosen).flatMap(([name, value]) => {
      const inBar = BAR.includes(name);
      const fixed = !inBar && typeof value === "number" && this.selectors.get(name).node.hidden;
      const varies = inBar && run[name]?.length > 1;
      if (value === null || !(fixed || varies || name === "step")) return [];
      const other = inBar && value !== state[name] && state[name] !== manifest.allOutputs;
      const bare = name === "method" || value === manifest.allOutputs;
      const text = `${bare ? "" : selectorLabel(name).toLowerCase()} ${optionLabel(name, value)}`.trim();
      const title = other ? `There is nothing here for ${readable(state[name])}` : null;
      const attributes = { class: `chip${other ? " other" : ""}`, title };
      return [element("span", attributes, other ? `showing ${text}` : text)];
    });
    this.chips.replaceChildren(...chips);
  }

  /** What the method said at the checkpoint shown, and why the slider's checkpoint is missing. */
  showRemarks(frame) {
    const { state } = this.page;
    const { panel, chosen } = this;
    const method = panel.method === manifest.chosenMethod ? chosen.method : panel.method;
    const said = method ? frame.records([["run", state.run], ["method", method]]) : [];
    const all = said.filter(({ head }) => head === null || head === (chosen.head ?? state.head));
    const steps = all.map((remark) => remark.step);
    const step = chosen.step ?? (chosen.method ? state.step : inForce(steps, state.step));
    const stopped = (remark) => ["failed", "skipped"].includes(remark.tone);
    const here = all.filter((r) => r.step === step || (r.step === state.step && stopped(r)));
    const notes = here.filter((r) => r.tone !== "evidence").map((r) => note(r.text, r.tone));
    if (panel.lostCheckpoints && chosen.step !== state.step) {
      notes.push(note(`Some checkpoints were left out ${FOR_SIZE} the rest.`));
    }
    this.remarks.replaceChildren(...notes);
    const evidence = here.filter((remark) => remark.tone === "evidence" && !chosen.method);
    this.evidence.replaceChildren(...evidence.map((remark) => element("span", {}, remark.text)));
  }
}

function listing({ filename, text }) {
  const onclick = (event) => {
    event.preventDefault();
    download(filename, text);
  };
  const summary = element("summary", {}, filename, element("button", { class: "link", onclick }, "Download"));
  return element("details", {}, summary, element("pre", {}, text));
}
