// Draws a panel's chart, and saves it.

const MOST_SVG_MARKS = 5000;
const SMALLEST_SCALE = 0.7;
const tooltip = document.getElementById("tooltip");

function showTooltip(_handler, event, _item, value) {
  tooltip.hidden = value === null || value === undefined || value === "";
  if (tooltip.hidden) return;
  const pairs = typeof value === "object" ? Object.entries(value) : [["", value]];
  const known = pairs.filter(([, text]) => text !== "null" && text !== "NaN");
  tooltip.replaceChildren(...known.flat().map((text) => element("span", {}, String(text))));
  const { width, height } = tooltip.getBoundingClientRect();
  const beside = (at, size, room) => (at + size + 24 < room ? at + 14 : Math.max(0, at - size - 14));
  tooltip.style.left = `${beside(event.clientX, width, innerWidth)}px`;
  tooltip.style.top = `${beside(event.clientY, height, innerHeight)}px`;
}

const EMBEDDING = { renderer: "none", actions: false, defaultStyle: false, logLevel: 1 };

// Vega logs a failure and goes on, which would leave half a figure and no word of it. The bundle
// gives its View class away only through an instance.
const watchedView = vegaEmbed(element("div"), {}, EMBEDDING).then(
  ({ view }) =>
    class extends view.constructor {
      error(error) {
        this.failure ??= error;
      }
    },
);

function countMarks(node) {
  const single = ["line", "area"].includes(node.marktype);
  return single ? 1 : (node.items ?? []).reduce((sum, item) => sum + countMarks(item), 1);
}

class Figure {
  constructor(panel, onPick) {
    const params = Object.keys(panel.switches).map((name) => ({ name, value: null }));
    this.spec = { ...panel.spec, params: [...params, ...(panel.spec.params ?? [])] };
    this.node = element("div", { class: `figure${panel.picks ? " picks" : ""}` });
    if (panel.picks) this.node.onclick = (event) => this.pick(event, onPick);
  }

  /** A view of its own for every choice: no scale or layout is left over from the last one. */
  async view(spec, mode, onCompiled) {
    const patch = (compiled) => {
      onCompiled?.(compiled);
      const data = compiled.data.map((set) =>
        set.name in this.datasets ? { ...set, values: this.datasets[set.name] } : set,
      );
      const signals = (compiled.signals ?? []).map((signal) =>
        signal.name in this.switches ? { ...signal, value: this.switches[signal.name] } : signal,
      );
      return { ...compiled, data, signals };
    };
    const config = mode === "vega-lite" ? manifest.config : {};
    const viewClass = await watchedView;
    const options = { ...EMBEDDING, mode, config, patch, viewClass, tooltip: showTooltip };
    const { view } = await vegaEmbed(element("div"), spec, options);
    if (view.failure) throw view.failure;
    return view;
  }

  async draw(datasets, switches) {
    Object.assign(this, { datasets, switches });
    const view = await (this.compiled
      ? this.view(this.compiled, "vega")
      : this.view(this.spec, "vega-lite", (compiled) => (this.compiled = compiled)));
    const holder = element("div");
    const crowded = countMarks(view.scenegraph().root) > MOST_SVG_MARKS;
    await view.renderer(crowded ? "canvas" : "svg").initialize(holder).runAsync();
    this.shown?.finalize();
    this.shown = view;
    this.surface = holder.querySelector("svg, canvas");
    this.width = parseFloat(this.surface.style.width || this.surface.getAttribute("width"));
    this.surface.style.minWidth = `${this.width * SMALLEST_SCALE}px`;
    this.node.replaceChildren(holder);
    tooltip.hidden = true;
  }

  pick(event, onPick) {
    const name = this.compiled?.scales?.find((scale) => /(^|_)x$/.test(scale.name))?.name;
    if (!name || !this.shown) return;
    const box = this.surface.getBoundingClientRect();
    const left = this.shown.origin()[0] + this.shown.padding().left;
    const x = ((event.clientX - box.left) * this.width) / box.width - left;
    const scale = this.shown.scale(name);
    if (scale.invert && x >= -8 && x <= scale.range()[1] + 8) onPick(scale.invert(x));
  }

  async save(format, filename, text, subtitle) {
    const { datasets, params, ...inner } = this.spec;
    const title = { text, subtitle, fontSize: 15, frame: "bounds", offset: 14 };
    const spec = { datasets, params, title, padding: 14, vconcat: [inner] };
    const view = await this.view(spec, "vega-lite");
    if (format === "png") {
      const canvas = await view.toCanvas(2);
      canvas.toBlob((blob) => download(`${filename}.png`, blob, "image/png"));
    } else if (format === "svg") {
      download(`${filename}.svg`, await view.toSVG(), "image/svg+xml");
    } else {
      printAlone(await view.toSVG(), filename);
    }
    view.finalize();
  }
}

/** The browser's own PDF writer keeps lines as vectors and embeds the fonts of any script. */
function printAlone(text, filename) {
  const svg = new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
  const [width, height] = ["width", "height"].map((side) => Number(svg.getAttribute(side)) + 2);
  const paper = element("style", {}, `@page { size: ${width}px ${height}px; margin: 0 }`);
  const sheet = document.getElementById("sheet");
  const title = document.title;
  sheet.replaceChildren(paper, svg);
  document.body.classList.add("sheet");
  document.title = filename;
  onafterprint = () => {
    sheet.replaceChildren();
    document.body.classList.remove("sheet");
    document.title = title;
  };
  print();
}
