// Sorting, filtering and charts. Trace text reaches the page only as textContent or on a canvas.
"use strict";

const root = document.documentElement;
const tip = document.getElementById("tip");
const redraws = [];

const colour = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();
const words = (name) => name.replaceAll("_", " ");
const sum = (values) => values.reduce((a, b) => a + b, 0);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function scaled(value, base, units, digits = 3) {
  let power = 0;
  for (; Math.abs(value) >= base && power < units.length - 1; power++) value /= base;
  return `${+value.toPrecision(digits)} ${units[power]}`;
}
const time = (ns, digits) => scaled(ns, 1000, ["ns", "us", "ms", "s"], digits);
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function legend(figure, entries) {
  const box = add(figure, "div", { className: "legend" });
  for (const [name, label] of entries) {
    const entry = add(box, "span");
    add(entry, "i").style.background = `var(--${name})`;
    entry.append(label);
  }
}

function ticks(low, high, count, unit = 1) {
  const rough = (high - low) / unit / count || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = unit * power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

// A canvas that is painted again on every resize and change of theme.
// `paint` gets a pen and the width; `describe` gets a point, and returns its tooltip.
function canvasChart(figure, height, paint, describe) {
  const canvas = add(figure, "canvas");
  canvas.style.height = `${height}px`;
  const pen = canvas.getContext("2d");
  pen.label = (text, x, y, align = "left", ink = "faint") => {
    Object.assign(pen, { textAlign: align, fillStyle: colour(ink) });
    pen.fillText(text, x, y);
  };
  pen.path = (points, ink = "line", width = 1) => {
    Object.assign(pen, { strokeStyle: colour(ink), lineWidth: width });
    pen.beginPath();
    for (const [x, y] of points) pen.lineTo(x, y);
    pen.stroke();
  };
  const redraw = () => {
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
    paint(pen, canvas.clientWidth);
  };
  canvas.addEventListener("pointermove", (event) => {
    tip.textContent = describe(event.offsetX, event.offsetY, canvas.clientWidth) || "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${clamp(event.clientX + 14, 0, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${clamp(event.clientY + 14, 0, innerHeight - tip.offsetHeight)}px`;
  });
  canvas.addEventListener("pointerleave", () => (tip.hidden = true));
  redraws.push(redraw);
  return { canvas, redraw };
}

const LEFT = 70;

function valueAxis(pen, width, bottom, most, format, unit) {
  const y = (value) => bottom - (value / (most || 1)) * (bottom - 12);
  for (const value of ticks(0, most, 4, unit)) {
    pen.path([[LEFT, y(value)], [width, y(value)]]);
    pen.label(format(value), LEFT - 6, y(value), "right");
  }
  return y;
}

function steps(figure, bars) {
  const split = [["compute", "compute"], ["communication", "exposed comm"], ["memory", "exposed memory"], ["idle", "idle"]];
  const parts = bars[0].parts.length > 1 ? split : [["host_op", "step time"]];
  const slot = (width) => Math.min((width - LEFT) / bars.length, 90);
  canvasChart(figure, 200, (pen, width) => {
    const y = valueAxis(pen, width, 178, Math.max(...bars.map((bar) => sum(bar.parts))), time);
    bars.forEach((bar, i) => {
      const x = LEFT + i * slot(width);
      bar.parts.forEach((ns, part) => {
        pen.fillStyle = colour(parts[part][0]);
        pen.fillRect(x + slot(width) * 0.1, y(sum(bar.parts.slice(0, part + 1))), slot(width) * 0.8, y(0) - y(ns));
      });
      if (i % Math.ceil(45 / slot(width)) === 0) pen.label(bar.label, x + slot(width) / 2, 190, "center");
    });
  }, (x, _, width) => {
    const bar = bars[Math.floor((x - LEFT) / slot(width))];
    return bar && [`iteration ${bar.label}`, ...bar.parts.map((ns, i) => `${parts[i][1]} ${time(ns)}`)].join("\n");
  });
  legend(figure, parts);
}

function timeline(figure, data) {
  const [left, top, row, count] = [112, 18, 52, data.bin_count];
  let [low, high] = [0, count];
  // Running totals make the mean over any range of bins one subtraction.
  const totals = data.lanes.map((lane) => Object.entries(lane.series).map(([name, shares]) => {
    const before = new Float64Array(count + 1);
    shares.forEach((share, i) => (before[i + 1] = before[i] + share));
    return [name, before];
  }));
  const binAt = (x, width) => low + ((x - left) / (width - left)) * (high - low);
  const binsAt = (x, width) => {
    const first = clamp(Math.floor(binAt(x, width)), 0, count - 1);
    return [first, clamp(Math.floor(binAt(x + 1, width)), first + 1, count)];
  };
  const shares = (lane, [first, last]) => totals[lane].map(([name, before]) => [name, (before[last] - before[first]) / (last - first)]);
  const ns = (bin) => data.start_ns + bin * data.bin_ns;
  const controls = add(figure, "div", { className: "controls" });
  const bottom = top + row * data.lanes.length;

  const { canvas, redraw } = canvasChart(figure, bottom + 18, (pen, width) => {
    const x = (at) => left + ((at - ns(low)) / (ns(high) - ns(low))) * (width - left);
    data.lanes.forEach((lane, i) => {
      const inks = Object.fromEntries(totals[i].map(([name]) => [name, colour(name)]));
      pen.label(lane.name, 0, top + row * (i + 0.45));
      pen.fillStyle = colour("panel");
      pen.fillRect(left, top + row * i, width, row - 6);
      for (let column = left; column < width; column++) {
        let y = top + row * (i + 1) - 6;
        for (const [name, share] of shares(i, binsAt(column, width))) {
          const height = (share / 100) * (row - 6);
          pen.fillStyle = inks[name];
          pen.fillRect(column, (y -= height), 1, height);
        }
      }
    });
    let free = left;
    for (const [start, index] of data.steps) {
      if (x(start) < free) continue;
      pen.path([[x(start), 2], [x(start), bottom - 6]], "faint");
      pen.label(`step ${index}`, x(start) + 4, 8);
      free = x(start) + 70;
    }
    for (const at of ticks(ns(low), ns(high), width / 130)) {
      pen.label(time(at, 8), x(at), bottom + 6, x(at) > width - 40 ? "right" : "center");
    }
  }, (x, y, width) => {
    const i = Math.floor((y - top) / row);
    if (x < left || !data.lanes[i]) return "";
    const bins = binsAt(x, width);
    const name = data.lanes[i].labels[data.lanes[i].label[(bins[0] + bins[1] - 1) >> 1]];
    const parts = shares(i, bins).filter(([, share]) => share >= 0.5);
    return [time(ns(bins[0]), 6), ...parts.map(([key, share]) => `${words(key)} ${share.toFixed(0)}%`), name || ""].join("\n").trim();
  });

  const show = (start, length) => {
    low = clamp(start, 0, count - length);
    high = low + length;
    range.textContent = `${time(ns(low), 5)} to ${time(ns(high), 5)}, in bins of ${time(data.bin_ns)}`;
    redraw();
  };
  const zoom = (factor, about = (low + high) / 2) => {
    const length = clamp((high - low) * factor, Math.min(20, count), count);
    show(about - ((about - low) / (high - low)) * length, length);
  };
  add(controls, "button", { textContent: "Zoom in", onclick: () => zoom(0.5) });
  add(controls, "button", { textContent: "Zoom out", onclick: () => zoom(2) });
  add(controls, "button", { textContent: "Reset", onclick: () => show(0, count) });
  const range = add(controls, "output");
  add(controls, "span", { textContent: "(scroll to zoom, drag to pan)" });
  canvas.addEventListener("wheel", (event) => {
    if (event.deltaY > 0 && high - low >= count) return; // nothing left to zoom out: the page scrolls
    event.preventDefault();
    zoom(event.deltaY < 0 ? 0.8 : 1.25, clamp(binAt(event.offsetX, canvas.clientWidth), low, high));
  }, { passive: false });
  canvas.addEventListener("pointermove", (event) => {
    if (event.buttons) show(low - (event.movementX / (canvas.clientWidth - left)) * (high - low), high - low);
  });
  legend(figure, [...new Set(data.lanes.flatMap((lane) => Object.keys(lane.series)))].map((name) => [name, words(name)]));
  show(0, count);
}

function roofline(figure, { points, compute, memory }) {
  const peak = Math.max(0, ...compute.map((roof) => roof.peak_tflops));
  const fastest = Math.max(0, ...memory.map((roof) => roof.bandwidth_gbs)) / 1000;
  const decades = (values) => {
    const logs = values.filter((value) => value > 0 && isFinite(value)).map(Math.log10);
    return [Math.floor(Math.min(...logs) - 0.1), Math.ceil(Math.max(...logs) + 0.2)];
  };
  const [x0, x1] = decades([...points.map((point) => point.intensity), peak / fastest]);
  const [y0, y1] = decades([...points.map((point) => point.tflops), peak]);
  const longest = Math.max(...points.map((point) => point.time_ns || 1));
  const bottom = 380;
  const place = (intensity, tflops, width) => [
    LEFT + ((Math.log10(intensity) - x0) / (x1 - x0)) * (width - LEFT - 20),
    bottom - ((Math.log10(tflops) - y0) / (y1 - y0)) * (bottom - 10),
  ];
  const radius = (point) => 3 + 12 * Math.sqrt((point.time_ns || 1) / longest);
  const rate = (tflops) => scaled(tflops * 1e9, 1000, ["k", "M", "G", "T", "P"].map((unit) => `${unit}F/s`));
  canvasChart(figure, 420, (pen, width) => {
    const at = (x, y) => place(x, y, width);
    for (let x = x0; x <= x1; x++) {
      pen.path([at(10 ** x, 10 ** y0), at(10 ** x, 10 ** y1)]);
      pen.label(String(+(10 ** x).toPrecision(1)), at(10 ** x, 1)[0], bottom + 12, "center");
    }
    for (let y = y0; y <= y1; y++) {
      pen.path([at(10 ** x0, 10 ** y), at(10 ** x1, 10 ** y)]);
      pen.label(rate(10 ** y), LEFT - 6, at(1, 10 ** y)[1], "right");
    }
    pen.label("FLOPs per byte", (LEFT + width) / 2, bottom + 30, "center");
    for (const roof of memory) {
      const slope = roof.bandwidth_gbs / 1000;
      const ends = [Math.max(10 ** x0, 10 ** y0 / slope), Math.min(10 ** x1, (peak || 10 ** y1) / slope)];
      const middle = Math.sqrt(ends[0] * ends[1]);
      pen.path(ends.map((x) => at(x, x * slope)), "ink", 2);
      const [x, y] = at(middle, middle * slope);
      pen.label(`${roof.name} ${roof.bandwidth_gbs} GB/s`, x - 8, y - 12, "right", "ink");
    }
    for (const roof of compute) {
      const start = Math.max(10 ** x0, fastest ? roof.peak_tflops / fastest : 0);
      pen.path([at(start, roof.peak_tflops), at(10 ** x1, roof.peak_tflops)], "ink", 2);
      pen.label(`${roof.name} ${roof.peak_tflops} TFLOP/s`, width - 24, at(1, roof.peak_tflops)[1] - 10, "right", "ink");
    }
    pen.globalAlpha = 0.75;
    for (const point of points) {
      pen.fillStyle = colour({ compute: "compute", memory: "communication" }[point.bound] || "kernel_gap");
      pen.beginPath();
      pen.arc(...at(point.intensity, point.tflops), radius(point), 0, 2 * Math.PI);
      pen.fill();
    }
  }, (x, y, width) => points.filter((point) => {
    const [px, py] = place(point.intensity, point.tflops, width);
    return Math.hypot(px - x, py - y) <= radius(point);
  }).slice(0, 4).map((point) => {
    const share = point.attainable_pct === null ? "" : `, ${point.attainable_pct}% of its roof`;
    return `${point.name}\n${time(point.time_ns || 0)}, ${rate(point.tflops)}${share}`;
  }).join("\n"));
  legend(figure, [["compute", "compute-bound"], ["communication", "memory-bound (area shows time; point at an op for its name)"]]);
}

function memory(figure, { device, samples }) {
  if (!samples.length) return;
  const curves = [["reserved_bytes", "kernel_gap", "reserved"], ["allocated_bytes", "compute", "allocated"]]
    .filter(([key]) => samples.some((sample) => sample[key]));
  const first = samples[0].start_ns;
  const last = first + ((samples.at(-1).start_ns - first) * samples.length) / Math.max(samples.length - 1, 1) + 1;
  const x = (ns, width) => LEFT + ((ns - first) / (last - first)) * (width - LEFT);
  add(figure, "h4", { textContent: device });
  canvasChart(figure, 200, (pen, width) => {
    const most = Math.max(1, ...curves.flatMap(([key]) => samples.map((sample) => sample[key])));
    const y = valueAxis(pen, width, 178, most, size, 1024 ** Math.floor(Math.log2(most) / 10));
    for (const [key, ink] of curves) {
      const corners = samples.flatMap((sample, i) => [sample.start_ns, samples[i + 1]?.start_ns ?? last].map((ns) => [x(ns, width), y(sample[key])]));
      pen.path(corners, ink, 2);
    }
    for (const at of ticks(first, last, width / 130)) pen.label(time(at, 6), x(at, width), 190, x(at, width) > width - 40 ? "right" : "center");
  }, (px, _, width) => {
    const sample = samples.findLast((one) => x(one.start_ns, width) <= px);
    return sample && [time(sample.start_ns, 6), ...curves.map(([key, , name]) => `${name} ${size(sample[key])}`)].join("\n");
  });
  legend(figure, curves.map(([, ink, name]) => [ink, name]));
}

function heat(figure, { rows, columns, figures_ns: figures }) {
  if (!Object.keys(figures).length) return;
  const controls = add(figure, "div", { className: "controls" });
  const choice = add(controls, "select", { ariaLabel: "Figure" });
  for (const name of Object.keys(figures)) add(choice, "option", { value: name, textContent: words(name) });
  if (figures.exposed_communication) choice.value = "exposed_communication";
  const range = add(controls, "output");
  const row = clamp(Math.floor(520 / rows.length), 2, 24);
  const cell = (width) => Math.min((width - LEFT) / columns.length, 140);
  const { redraw } = canvasChart(figure, row * rows.length + 22, (pen, width) => {
    const values = figures[choice.value].flat().filter((ns) => ns >= 0).sort((a, b) => a - b);
    const [least, most] = [values[0], values.at(-1)];
    range.textContent = `by rank and iteration, from ${time(least)} (pale) to ${time(most)} (deep)`;
    figures[choice.value].forEach((line, i) => {
      if (i % Math.ceil(14 / row) === 0) pen.label(`rank ${rows[i]}`, LEFT - 6, row * (i + 0.5), "right");
      line.forEach((ns, j) => {
        if (ns < 0) return;
        const depth = (ns - least) / (most - least || 1);
        pen.fillStyle = `hsl(205 80% ${94 - 68 * depth}%)`;
        pen.fillRect(LEFT + j * cell(width), row * i, cell(width) - (cell(width) > 6), row - (row > 6));
        if (row < 16 || cell(width) < 60) return;
        Object.assign(pen, { textAlign: "center", fillStyle: depth > 0.6 ? "#fff" : "#000" });
        pen.fillText(time(ns), LEFT + (j + 0.5) * cell(width), row * (i + 0.5));
      });
    });
    columns.forEach((name, j) => {
      if (j % Math.ceil(60 / cell(width)) === 0) pen.label(name, LEFT + (j + 0.5) * cell(width), row * rows.length + 12, "center");
    });
  }, (x, y, width) => {
    const [i, j] = [Math.floor(y / row), Math.floor((x - LEFT) / cell(width))];
    const ns = figures[choice.value][i]?.[j];
    return ns >= 0 && `rank ${rows[i]}, iteration ${columns[j]}\n${time(ns)}`;
  });
  choice.onchange = redraw;
}

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const numeric = header.classList.contains("n");
  const falling = header.ariaSort ? header.ariaSort === "ascending" : numeric;
  for (const other of header.parentNode.cells) other.ariaSort = null;
  header.ariaSort = falling ? "descending" : "ascending";
  const compare = (a, b) => ("v" in a.dataset || "v" in b.dataset
    ? (a.dataset.v ?? -1e300) - (b.dataset.v ?? -1e300)
    : a.textContent.localeCompare(b.textContent, "en", { numeric: true }));
  const cell = (line) => line.cells[header.cellIndex];
  body.append(...[...body.rows].sort((a, b) => (falling ? -1 : 1) * compare(cell(a), cell(b))));
}

function filter(input) {
  for (const line of input.closest(".table").querySelector("tbody").rows) {
    const text = [...line.cells].map((cell) => `${cell.textContent} ${cell.title}`).join(" ");
    line.hidden = !text.toLowerCase().includes(input.value.toLowerCase());
  }
}

const redrawAll = () => redraws.forEach((redraw) => redraw());
const setDark = (dark) => {
  root.classList.toggle("dark", dark);
  redrawAll();
};
const charts = { steps, timeline, roofline, memory, heat };
const system = matchMedia("(prefers-color-scheme: dark)");

for (const button of document.querySelectorAll("th button")) button.onclick = () => sortBy(button.parentNode);
for (const input of document.querySelectorAll("input[type=search]")) input.oninput = () => filter(input);
for (const figure of document.querySelectorAll("[data-chart]")) {
  charts[figure.dataset.chart](figure, JSON.parse(figure.firstChild.textContent));
}
document.getElementById("theme").onclick = () => setDark(!root.classList.contains("dark"));
system.onchange = () => setDark(system.matches);
addEventListener("resize", redrawAll);
setDark(system.matches);
