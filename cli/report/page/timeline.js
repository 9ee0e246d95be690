// The timeline's state and its controls. One trace is shown, or two that share the time axis.

const LEAST_SPAN_NS = 50;
const TIMELINE_HELP = "Drag or press ← → to pan. Ctrl and the wheel, a pinch, or + and − zoom. Click or tap a slice for its links; ↑ ↓ and , . pick one by keyboard, and Enter zooms to it.";

// How much later the other trace's time 0 is, and what that rests on.
function alignment(own, other) {
  if (own.zero_ns !== null && other.zero_ns !== null) return [other.zero_ns - own.zero_ns, "on the same clock, aligned by their collectives"];
  const [steps, others] = [own, other].map((each) => each.trace.timeline.steps);
  const same = others.index.includes(steps.named.typical) ? steps.named.typical : others.named.typical;
  const shift = steps.start_ns[steps.index.indexOf(steps.named.typical)] - others.start_ns[others.index.indexOf(same)];
  return isNaN(shift) ? [0, "on another clock: both start at 0"] : [shift, `on another clock: its step ${same} is put at the start of step ${steps.named.typical}`];
}

class Timeline {
  constructor(figure, panels, context) {
    Object.assign(this, { figure, panels, context, main: panels[0], data: panels[0].trace.timeline });
    this.first = Math.min(...panels.map((panel) => panel.trace.timeline.start_ns + panel.shift));
    this.last = Math.max(...panels.map((panel) => panel.trace.timeline.end_ns + panel.shift));
    this.addControls();
    // Two whole traces do not fit one screen, so their devices come first, close together.
    const brief = panels[1] ? panels.map((panel) => ({ ...panel, whole: panel })) : [];
    for (const panel of [...brief, ...panels]) this.addPanel(panel);
    this.panels = [...panels, ...brief];
    this.details = add(figure, "div", { className: "details", hidden: true, "aria-live": "polite" });
    this.legend = add(figure, "div");
    add(figure, "p", { className: "faint" }, TIMELINE_HELP);
    this.layOut();
    this.mark();
    this.open();
    redraws.push(() => this.paint());
  }

  addControls() {
    const { steps } = this.data;
    const top = add(this.figure, "div", { className: "controls" });
    const button = (parent, label, onclick) => add(parent, "button", { onclick }, label);
    const phases = Object.keys(steps.named).filter((role) => role !== "typical" && role !== "slowest");
    for (const role of steps.index.length ? [...(phases.length ? phases : ["typical"]), "slowest"] : []) {
      const label = phases.includes(role) ? `Typical ${role}` : `${role[0].toUpperCase()}${role.slice(1)} step`;
      button(top, label, () => this.showStep(steps.index.indexOf(steps.named[role])));
    }
    button(top, "Whole trace", () => this.show(this.first, this.last));
    button(top, "Zoom in", () => this.zoom(0.5));
    button(top, "Zoom out", () => this.zoom(2));
    this.range = add(top, "output", { className: "range" });

    const options = add(this.figure, "div", { className: "controls" });
    const input = add(options, "input", { type: "search", placeholder: "Find by words", value: address.get("find", ""), "aria-label": "Find slices" });
    input.oninput = () => {
      address.keep({ find: input.value, mark: null, kind: null });
      this.mark();
      this.paint();
    };
    input.onkeydown = (event) => event.key === "Enter" && this.showMatch(1);
    this.matchButtons = [button(options, "Previous", () => this.showMatch(-1)), button(options, "Next", () => this.showMatch(1))];
    this.found = add(options, "output", { className: "found" });
    if (this.data.slices.type.some((type) => this.data.slices.types[type].endsWith("frame"))) {
      this.framesChoice = choice(options, "Python frames:", [["own", "yours and modules"], ["all", "all"], ["none", "none"]], this.frames(), (frames) => this.setFrames(frames));
    }
    if (this.data.bins.lanes[0].is_work) {
      checkbox(options, "Launch arrows", !address.get("no_arrows"), (on) => {
        address.keep({ no_arrows: on ? null : "1" });
        this.paint();
      });
    }
    const others = this.context.index.traces.map((trace, place) => [place, trace.label]).filter(([place]) => place !== this.main.place);
    if (!others.length) return;
    choice(options, "Beside:", [["none", "nothing"], ...others], this.panels[1]?.place ?? "none", (beside) => address.follow({ ...address.values, beside, slice: null, panel: null })).id = "timeline-beside";
  }

  addPanel(panel) {
    if (this.panels.length > 1) {
      const note = panel.whole ? panel.note : "slice by slice";
      add(add(this.figure, "h3", {}, panel.label), "span", { className: "faint" }, note ? `, ${note}` : "");
    }
    Object.assign(panel, { picked: -1, pickedRow: -1, pickedWork: [], canvas: addCanvas(this.figure, `Timeline of ${panel.label}. ${TIMELINE_HELP}`) });
    panel.x = (ns) => (ns - panel.low) / panel.perPixel;
    panel.ns = (x) => panel.low + x * panel.perPixel;
    listenToTimeline(this, panel);
  }

  frames() {
    return Object.hasOwn(HIDDEN_TYPES, address.get("frames")) ? address.get("frames") : "own";
  }

  setFrames(frames) {
    address.keep({ frames });
    this.framesChoice.value = frames;
    this.layOut();
    this.paint();
  }

  layOut() {
    const types = new Set();
    for (const panel of this.panels) {
      Object.assign(panel, layOut(panel.trace, this.frames(), !!panel.whole));
      for (const row of panel.rows) for (const [type] of row.bins?.before ?? []) types.add(type);
    }
    this.legend.replaceChildren();
    const underlined = this.data.bins.lanes[0].is_work ? [["bad", "underlined: work on the critical path"]] : [];
    legend(this.legend, [...[...types].map((type) => [type, words(type)]), ...underlined]);
  }

  // Marks the calls of a name, or the slices that hold some words.
  mark() {
    const [query, name, kind] = [address.get("find", ""), address.number("mark"), address.get("kind", "kernel")];
    const text = kind === "point" ? this.main.trace.points[name]?.label : this.main.trace.names[name];
    for (const panel of this.panels) {
      const { trace } = panel;
      const { slices } = trace.timeline;
      const isMatch = query && trace.names.map(matcher(query));
      const own = kind === "point" ? trace.points.findIndex((point) => point.label === text) : trace.idOf.get(text);
      panel.matches = null;
      if (panel.whole) continue;
      if (query) panel.matches = range(slices.start.length).filter((i) => isMatch[slices.name[i]] && slices.laneOf(i).isRecorded);
      else if (text !== undefined) panel.matches = own >= 0 ? slicesOf(trace, kind, own) : [];
      panel.matches?.sort((a, b) => slices.start[a] - slices.start[b]);
      panel.isMarked = panel.matches?.length ? new Uint8Array(slices.start.length) : null;
      for (const i of panel.matches ?? []) panel.isMarked[i] = 1;
    }
    const { matches } = this.main;
    const of = query || !matches ? "" : ` of ${(kind === "point" ? text : this.main.trace.short(name)).slice(0, 50)}`;
    this.found.textContent = !matches ? "" : matches.length ? `${plural(matches.length, "slice")}${of}` : "No kept slice matches.";
    for (const button of this.matchButtons) button.hidden = !matches?.length;
  }

  // Goes where the address says.
  open() {
    const { steps, slices } = this.data;
    const [from, to, at, length] = ["from", "to", "at", "length"].map((key) => address.number(key));
    const panel = this.panels[address.number("panel")] ?? this.main;
    const slice = panel.trace.timeline.slices.start[address.number("slice")] === undefined ? -1 : address.number("slice");
    const wanted = address.get("step", "typical");
    const step = steps.index.indexOf(address.number("step") ?? steps.named[wanted] ?? steps.named.typical);
    const isIn = (i) => stepAt(this.data, slices.start[i]) === step;
    const longest = this.main.matches?.reduce((a, b) => (slices.duration[b] > slices.duration[a] ? b : a), this.main.matches[0]);
    for (const each of this.panels) each.band = at === null ? null : [at - each.shift, at - each.shift + (length ?? 0)];
    this.show(this.first, this.last, false);
    if (from !== null && to > from) {
      this.show(from, to, false);
      if (slice >= 0) this.pick(panel, slice);
    } else if (slice >= 0) this.showSlice(panel, slice, 5);
    else if (at !== null) this.showMoment(at, length);
    else if (longest !== undefined && !this.main.matches.some(isIn) && !address.get("step")) this.showSlice(this.main, longest, 5);
    else if (step >= 0) this.showStep(step, false);
  }

  paint() {
    for (const panel of this.panels) {
      const pen = new Pen(panel.canvas, panel.height);
      const perPixel = (this.high - this.low) / pen.width;
      Object.assign(panel, { low: this.low - panel.shift, high: this.high - panel.shift, width: pen.width, perPixel, showsArrows: !address.get("no_arrows") });
      paintPanel(pen, panel);
    }
  }

  show(low, high, isChosen = true) {
    const span = clamp(high - low, LEAST_SPAN_NS, Math.max(this.last - this.first, LEAST_SPAN_NS));
    this.low = clamp(low, this.first, Math.max(this.last - span, this.first));
    this.high = this.low + span;
    this.range.textContent = `${moment(this.low, span / 100)} to ${moment(this.high, span / 100)} (${time(span)})`;
    if (isChosen) address.keep({ from: Math.round(this.low), to: Math.round(this.high), step: null });
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.paint();
    });
  }

  zoom(factor, about = (this.low + this.high) / 2) {
    const scale = Math.max(factor, LEAST_SPAN_NS / (this.high - this.low));
    this.show(about - (about - this.low) * scale, about + (this.high - about) * scale);
  }

  pan(ns) {
    this.show(this.low + ns, this.high + ns);
  }

  showStep(at, isChosen = true, panel = this.main) {
    const { steps } = panel.trace.timeline;
    const [start, end] = [steps.launches_from_ns[at] + panel.shift, steps.end_ns[at] + panel.shift];
    this.show(start - (end - start) / 100, end + (end - start) / 100, isChosen);
  }

  // A gap, with as much before and after it. A point in time is shown in its step.
  showMoment(at, length) {
    const { slices } = this.data;
    const margin = length || (this.last - this.first) / 50;
    if (!length && stepAt(this.data, at) >= 0) this.showStep(stepAt(this.data, at), false);
    else this.show(at - margin, at + (length ?? 0) + margin, false);
    const gaps = slices.lanes.find((lane) => lane.kind === "gaps" && lane.device === address.get("gap"));
    const gap = gaps ? mainSlice(slices, [range(gaps.count, gaps.first)], at + length / 2, at + length / 2) : -1;
    if (gap >= 0) this.pick(this.main, gap);
  }

  // Picks a slice. With `times`, the view becomes that many times as long as it. Else it only moves.
  showSlice(panel, slice, times = null) {
    const { slices } = panel.trace.timeline;
    const [start, end] = [slices.start[slice] + panel.shift, slices.end[slice] + panel.shift];
    const span = times ? Math.max(end - start, 200) * times : this.high - this.low;
    if (times || end < this.low || start > this.high) this.show((start + end - span) / 2, (start + end + span) / 2);
    if (panel.rowOf[slice] < 0 && this.framesChoice && !panel.whole) this.setFrames("all");
    this.pick(panel, slice);
    // The row may lie below the window, or under the details.
    requestAnimationFrame(() => {
      const y = panel.canvas.getBoundingClientRect().top + (panel.rows[panel.rowOf[slice]]?.y ?? 0);
      const room = innerHeight - this.details.offsetHeight - 2 * BIN_HEIGHT;
      if (panel.canvas.isConnected) scrollBy(0, y - clamp(y, BIN_HEIGHT, room));
    });
  }

  showMatch(direction) {
    const { matches, picked } = this.main;
    if (!matches?.length) return;
    const next = firstWhere(matches.length, (at) => this.data.slices.start[matches[at]] >= this.low);
    const at = matches.includes(picked) ? matches.indexOf(picked) + direction : next - (direction < 0);
    this.showSlice(this.main, matches.at(at % matches.length));
  }

  // Without a slice, `lines` may say what else lies there.
  pick(panel, slice, lines = []) {
    for (const each of this.panels) Object.assign(each, { picked: -1, pickedRow: -1, pickedWork: [] });
    Object.assign(panel, { picked: slice, pickedWork: workOf(panel.trace.timeline.slices, slice) });
    address.keep({ slice: slice < 0 ? null : slice, panel: (slice >= 0 && this.panels.indexOf(panel)) || null, from: Math.round(this.low), to: Math.round(this.high) });
    this.details.replaceChildren();
    this.details.hidden = slice < 0 && !lines.length;
    add(this.details, "button", { className: "close", onclick: () => { this.pick(panel, -1); panel.canvas.focus({ preventScroll: true }); } }, "Close");
    if (slice >= 0) {
      drawSliceDetails(this.details, panel, (other) => {
        this.showSlice(panel.whole ?? panel, other);
        (panel.whole ?? panel).canvas.focus({ preventScroll: true });
      });
    } else add(this.details, "p", {}, lines.join(" · "));
    this.paint();
  }
}

CHARTS.timeline = async (figure, _, context) => {
  const { index, place } = context;
  const beside = address.get("beside") ? address.number("beside") : place === 0 ? index.beside : null;
  const places = index.traces[beside] && beside !== place ? [place, beside] : [place];
  const panels = await Promise.all(places.map(async (at) => ({ ...index.traces[at], place: at, shift: 0, trace: await load(`trace-${at}`) })));
  if (panels[1]) [panels[1].shift, panels[1].note] = alignment(...panels);
  if (figure.isConnected) new Timeline(figure, panels, context).paint();
};
