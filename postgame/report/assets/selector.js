// One choice among options: a slider for many numbers, buttons for a few words, or else a menu.

class Selector {
  constructor(name, onChoose) {
    this.name = name;
    this.label = selectorLabel(name);
    this.onChoose = onChoose;
    this.node = element("div", { class: "selector", "data-selector": name, hidden: "" });
  }

  /** The controls are rebuilt only when the options change, so that a drag goes on. */
  show(options, value) {
    const key = JSON.stringify(options);
    if (key !== this.key) {
      this.key = key;
      this.node.hidden = options.length < 2;
      const numbers = options.every((option) => typeof option === "number");
      const sliding = numbers && (options.length > 8 || this.name === "step");
      const few = options.length <= 4 && options.join("").length <= 36 && this.name !== "run";
      this.options = sliding ? options.toSorted((a, b) => a - b) : options;
      const controls = sliding ? this.slider() : few ? this.buttons() : this.menu();
      this.node.classList.toggle("sliding", sliding);
      this.node.replaceChildren(element("span", {}, this.label), ...controls);
    }
    this.mark(this.options.indexOf(value));
  }

  choose(index) {
    this.mark(index);
    this.onChoose(this.options[index]);
  }

  slider() {
    const input = element("input", {
      type: "range",
      max: this.options.length - 1,
      "aria-label": this.label,
      oninput: () => this.choose(input.valueAsNumber),
    });
    const width = readable(this.options.at(-1)).length;
    const output = element("output", { style: `min-width: ${width}ch` });
    this.mark = (index) => {
      input.value = index;
      output.textContent = input.ariaValueText = readable(this.options[index]);
    };
    return [input, output];
  }

  buttons() {
    const buttons = this.options.map((option, index) =>
      element("button", { onclick: () => this.choose(index) }, optionLabel(this.name, option)),
    );
    this.mark = (index) => buttons.forEach((button, i) => (button.ariaPressed = i === index));
    const group = { class: "segments", role: "group", "aria-label": this.label };
    return [element("div", group, ...buttons)];
  }

  menu() {
    const menu = element(
      "select",
      { "aria-label": this.label, onchange: () => this.choose(menu.selectedIndex) },
      ...this.options.map((option) => element("option", {}, optionLabel(this.name, option))),
    );
    this.mark = (index) => (menu.selectedIndex = index);
    return [menu];
  }
}
