// The address holds the view, and all that was chosen in it.

const address = {
  values: {},
  timer: null,

  read() {
    clearTimeout(this.timer);
    this.timer = null;
    this.values = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  },

  get(key, otherwise = null) {
    return this.values[key] ?? otherwise;
  },

  // Null where the key is absent or holds no number.
  number(key) {
    const value = Number(this.values[key] || NaN);
    return Number.isFinite(value) ? value : null;
  },

  spell(values) {
    return `#${new URLSearchParams(Object.entries(values).filter(([, value]) => (value ?? "") !== ""))}`;
  },

  // Where a link leads. It stays with the current trace, unless it names another.
  of(link) {
    return this.spell({ view: link.view, trace: this.values.trace, ...link });
  },

  // Note a choice without drawing anew. Browsers limit how often the history may change.
  keep(changes) {
    Object.assign(this.values, changes);
    this.timer ??= setTimeout(() => this.flush(), 300);
  },

  flush() {
    if (this.timer === null) return;
    clearTimeout(this.timer);
    this.timer = null;
    history.replaceState(null, "", this.spell(this.values));
  },

  follow(link) {
    this.flush();
    location.hash = this.of(link);
  },
};

function addLink(parent, label, link, properties = {}) {
  return add(parent, "a", { href: address.of(link), ...properties }, label);
}

// So that going back returns to the view as it was left.
addEventListener("click", (event) => event.target.closest?.("a") && address.flush(), true);
