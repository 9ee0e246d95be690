// The roofline. A picked dot leads to its op, its kernels and their calls.

const BOUND_INKS = { compute: "compute", memory: "communication" };
const flopRate = (tflops) => {
  const [unit, prefix] = [[1e3, "P"], [1, "T"], [1e-3, "G"], [1e-6, "M"]].find(([one]) => tflops >= one * 0.999) ?? [1e-9, "k"];
  return `${number(tflops / unit)} ${prefix}FLOP/s`;
};

function pointLines(point) {
  const rates = [point.tflops && flopRate(point.tflops), point.gbs && `${number(point.gbs)} GB/s`].filter(Boolean);
  const share = point.attainable_pct === null ? [] : [`${point.attainable_pct.toFixed(1)}% of its roof, ${point.bound}-bound`];
  return [point.label, `${time(point.time_ns)} in ${plural(point.count, "call")}`, ...rates, ...share];
}

function drawPoint(parent, at, context) {
  const { trace } = context;
  const point = trace.points[at];
  const card = add(parent, "div", { className: "card" });
  const [label, ...lines] = pointLines(point);
  add(card, "h3", {}, label);
  add(card, "p", {}, lines.join(" · "));
  const page = pageOf(trace, trace.names[point.name]);
  drawLinks(card, [
    ...(page ? [[trace.short(point.name), kindsOf(trace).op.has(point.name) ? { view: "op", name: point.name } : page]] : []),
    ["Its calls on the timeline", { view: "timeline", mark: at, kind: "point" }],
  ]);
  drawOriginTable(card, "kernel", originsOf(trace, "point", at), context);
}

CHARTS.roofline = (figure, { compute, memory }, context) => {
  const { points } = context.trace;
  const chosen = points[address.number("point")] ? address.number("point") : null;
  const drawn = range(points.length).filter((at) => points[at].intensity && points[at].tflops);
  const picked = drawn.length ? rooflineChart(figure, points, drawn, compute, memory) : null;
  if (chosen === null) return;
  if (drawn.includes(chosen)) picked(drawn.indexOf(chosen), true);
  drawPoint(figure, chosen, context);
};

// Returns the function that picks a dot.
function rooflineChart(figure, points, drawn, compute, memory) {
  const dots = drawn.map((at) => points[at]);
  const peak = largest(compute.map((roof) => roof.peak_tflops));
  const fastest = largest(memory.map((roof) => roof.bandwidth_gbs)) / 1000;
  const decades = (values) => {
    const logs = values.filter((value) => value > 0 && isFinite(value)).map(Math.log10);
    return [Math.floor(Math.min(...logs) - 0.1), Math.ceil(Math.max(...logs) + 0.2)];
  };
  const [x0, x1] = decades([...dots.map((dot) => dot.intensity), peak / fastest]);
  const [y0, y1] = decades([...dots.map((dot) => dot.tflops), peak]);
  const longest = largest(dots.map((dot) => dot.time_ns || 1));
  const [left, bottom] = [84, 350];
  const place = (intensity, tflops, width) => [
    left + ((Math.log10(intensity) - x0) / (x1 - x0)) * (width - left - 16),
    bottom - ((Math.log10(tflops) - y0) / (y1 - y0)) * (bottom - 10),
  ];
  const radius = (dot, width) => 3 + Math.min(width / 60, 12) * Math.sqrt((dot.time_ns || 1) / longest);

  function paintRoofs(pen, at) {
    // The facts above the chart have the rates too.
    const titled = (roof, rate) => (pen.width < 560 ? roof.name : `${roof.name} ${rate}`);
    for (const roof of compute) {
      const start = Math.max(10 ** x0, fastest ? roof.peak_tflops / fastest : 0);
      pen.line([at(start, roof.peak_tflops), at(10 ** x1, roof.peak_tflops)], "ink", 2);
      const [text, y] = [titled(roof, flopRate(roof.peak_tflops)), at(1, roof.peak_tflops)[1]];
      if (!pen.label(text, pen.width - 18, y - 9, "right", "ink")) pen.label(text, pen.width - 18, y + 10, "right", "ink");
    }
    for (const roof of memory) {
      const slope = roof.bandwidth_gbs / 1000;
      const ends = [Math.max(10 ** x0, 10 ** y0 / slope), Math.min(10 ** x1, (peak || 10 ** y1) / slope)];
      const middle = Math.sqrt(ends[0] * ends[1]);
      pen.line(ends.map((x) => at(x, x * slope)), "ink", 2);
      const [[x, y], text] = [at(middle, middle * slope), titled(roof, `${number(roof.bandwidth_gbs)} GB/s`)];
      const room = x - left - 8 - pen.context.measureText(text).width;
      pen.label(text, x - 4 - Math.min(room, 0), y - 12 + 1.5 * Math.min(room, 0), "right", "ink");
    }
  }

  const { pick } = itemChart(figure, {
    label: "Roofline: FLOP rate against FLOPs per byte",
    length: () => dots.length,
    height: () => bottom + 40,
    describe: (i) => ({ lines: pointLines(dots[i]) }),
    open: (i) => address.follow({ view: "roofline", point: drawn[i] }),
    itemAt(x, y, width) {
      const away = dots.map((dot) => {
        const [dotX, dotY] = place(dot.intensity, dot.tflops, width);
        const distance = Math.hypot(dotX - x, dotY - y);
        return distance <= radius(dot, width) + 4 ? distance : Infinity;
      });
      return Math.min(...away) < Infinity ? away.indexOf(Math.min(...away)) : -1;
    },
    paint(pen, picked) {
      const at = (x, y) => place(x, y, pen.width);
      for (let x = x0; x <= x1; x++) {
        pen.line([at(10 ** x, 10 ** y0), at(10 ** x, 10 ** y1)]);
        pen.label(number(10 ** x), at(10 ** x, 1)[0], bottom + 14, "center");
      }
      for (let y = y0; y <= y1; y++) {
        pen.line([at(10 ** x0, 10 ** y), at(10 ** x1, 10 ** y)]);
        pen.label(flopRate(10 ** y), left - 6, at(1, 10 ** y)[1], "right");
      }
      pen.label("FLOPs per byte", (left + pen.width) / 2, bottom + 31, "center");
      paintRoofs(pen, at);
      const circle = (dot, more) => {
        pen.context.beginPath();
        pen.context.arc(...at(dot.intensity, dot.tflops), radius(dot, pen.width) + more, 0, 2 * Math.PI);
      };
      for (const dot of dots) {
        Object.assign(pen.context, { globalAlpha: 0.7, fillStyle: colour(BOUND_INKS[dot.bound] ?? "kernel_gap") });
        circle(dot, 0);
        pen.context.fill();
      }
      if (picked === null) return;
      Object.assign(pen.context, { globalAlpha: 1, strokeStyle: colour("bad"), lineWidth: 3 });
      circle(dots[picked], 4);
      pen.context.stroke();
    },
  });
  const bounds = [...new Set(dots.map((dot) => dot.bound))];
  legend(figure, bounds.map((bound) => [BOUND_INKS[bound] ?? "kernel_gap", bound ? `${bound}-bound` : "no roof is known"])).append("A dot's area shows its time.");
  return pick;
}
