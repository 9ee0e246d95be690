// Bytes over time, or over a snapshot's entries, with the peak and any failure marked.

CHARTS.memory = (figure, { at, series, peak, failures = [], is_timed: isTimed, has_timeline: hasTimeline }) => {
  if (!at.length) return;
  const curves = Object.entries(series).filter(([, sizes]) => sizes.some(Boolean));
  const inkOf = (name) => (name === "reserved" ? "kernel_gap" : "compute");
  const [first, bottom] = [at[0], 190];
  const last = Math.max(at.at(-1) + Math.max((at.at(-1) - first) / Math.max(at.length - 1, 1), 1), peak.at, ...failures);
  const x = (value, width) => AXIS_WIDTH + ((Math.max(value, first) - first) / (last - first)) * (width - AXIS_WIDTH - 6);
  const where = (value, precision) => (isTimed ? moment(value, precision) : `entry ${count(value)}`);
  itemChart(figure, {
    label: `Memory, with its peak of ${size(peak.bytes)}`,
    length: () => at.length,
    height: () => bottom + 22,
    itemAt: (px, _, width) => firstWhere(at.length, (i) => x(at[i], width) > px) - 1,
    describe: (i) => ({
      lines: [`From ${where(at[i])}`, ...curves.map(([name, sizes]) => `${name} at most ${size(sizes[i])}`)],
      links: hasTimeline ? [["On the timeline", { view: "timeline", at: at[i], length: (at[i + 1] ?? Math.round(last)) - at[i] }]] : [],
    }),
    paint(pen, picked) {
      const most = Math.max(1, largest(curves.flatMap(([, sizes]) => sizes)));
      const y = pen.valueAxis(bottom, most, size, 1024 ** Math.floor(Math.log2(most) / 10));
      const px = (value) => x(value, pen.width);
      for (const [name, sizes] of [...curves].reverse()) {
        const corners = at.flatMap((start, i) => [start, at[i + 1] ?? last].map((value) => [px(value), y(sizes[i])]));
        pen.line(corners, inkOf(name), 2);
      }
      const marks = ticks(first, last, pen.width / 130);
      for (const value of marks) pen.label(where(value, marks.step), px(value), bottom + 12, "center");
      pen.line([[px(peak.at), 16], [px(peak.at), bottom]], "bad");
      pen.box(px(peak.at) - 4, y(peak.bytes) - 4, 8, 8, "bad");
      pen.label(`peak ${size(peak.bytes)}`, px(peak.at), 8, "center", "bad");
      for (const value of failures) pen.line([[px(value), 16], [px(value), bottom]], "memory", 3);
      if (picked !== null) pen.line([[px(at[picked]), 16], [px(at[picked]), bottom]], "ink");
    },
  });
  legend(figure, [...curves.map(([name]) => [inkOf(name), name]), ["bad", "peak"], ...(failures.length ? [["memory", "out of memory"]] : [])]);
};
