// The page of one kernel, op, module, source line or other slice: all that it is linked to.

const NOUNS = { kernel: "Kernel", op: "Op", module: "Module", source: "Source line", slice: "Host slice" };
const RELATED_TITLES = { kernel: "Kernels", op: "Ops and shapes", module: "Modules", source: "Source lines", point: "On the roofline" };
const RELATED_ROWS = 8;

// The chosen origins' time by one kind of name. Nothing is drawn where none has such a name.
function drawOriginTable(parent, kind, isChosen, context) {
  const { trace } = context;
  const { origins } = trace;
  const groups = new Map();
  isChosen.forEach((isOwn, row) => {
    if (!isOwn) return;
    const name = kind === "point" ? origins.point[row] : origins.innermost(kind, row);
    const shape = kind === "op" ? origins.shape[row] : -1;
    const key = `${name} ${shape}`;
    if (!groups.has(key)) groups.set(key, { name, shape, count: 0, ns: 0 });
    groups.get(key).count += origins.count[row];
    groups.get(key).ns += origins.time_ns[row];
  });
  const all = [...groups.values()].sort((a, b) => b.ns - a.ns);
  const total = sum(all.map((group) => group.ns));
  const named = all.filter(({ name }) => (kind === "point" ? trace.points[name] : name >= 0));
  if (!named.length) return;
  const hasShapes = named.some(({ shape }) => shape >= 0);
  const cells = ({ name, shape }) => (kind === "point"
    ? [{ value: trace.points[name].label, link: { view: "roofline", point: name } }, trace.points[name].attainable_pct]
    : [{ value: name, link: { view: kind, name } }, ...(hasShapes ? [shape < 0 ? null : shape] : [])]);
  const columns = kind === "point" ? [["Op and shapes", "name"], ["Of roof", "pct"]] : [[NOUNS[kind], "name"], ...(hasShapes ? [["Shapes", "name"]] : [])];
  columns.push(...(origins.on_device ? [["Launches", "count"], ["Device time", "ns"]] : [["Op calls", "count"], ["Host time", "ns"]]), ["Share", "pct"]);
  drawTable(parent, {
    title: RELATED_TITLES[kind],
    first_rows: RELATED_ROWS,
    columns: columns.map(([title, unit]) => ({ title, unit })),
    rows: named.map((group) => [...cells(group), group.count, group.ns, percent(group.ns, total)]),
  }, context);
}

function drawCalls(parent, calls, context) {
  const { timeline } = context.trace;
  const { slices, steps } = timeline;
  const issued = (i) => slices.start[slices.targetOf(i) >= 0 ? slices.targetOf(i) : i];
  const hasNames = calls.some((i) => slices.name[i] !== slices.name[calls[0]]);
  const columns = [["Starts at", "ns"], ["Duration", "ns"], ["In step", "count"], ["On", "text"], ["Critical path", "text"], ...(hasNames ? [["Name", "name"]] : [])];
  drawTable(parent, {
    title: `${plural(calls.length, "call")} that the timeline keeps, the longest first`,
    first_rows: RELATED_ROWS,
    columns: columns.map(([title, unit]) => ({ title, unit })),
    rows: calls.sort((a, b) => slices.duration[b] - slices.duration[a]).map((i) => [
      { value: slices.start[i], text: moment(slices.start[i]), link: { view: "timeline", slice: i } },
      slices.duration[i],
      steps.index[stepAt(timeline, slices.start[i])] ?? null,
      slices.laneOf(i).title,
      isKept(timeline, issued(i), issued(i)) ? !!slices.on_path[i] : null,
      slices.name[i],
    ]),
  }, context);
}

// Its rows in the tables of the other views. `isOwnView` picks which.
function drawMentions(parent, kind, name, isOwnView, context) {
  for (const [view, title] of context.titles.filter(([id]) => isOwnView(id))) {
    for (const table of context.trace.views[view].filter((block) => block.type === "table")) {
      const at = table.columns.findIndex((column) => column.unit === "name");
      if ((KIND_OF_COLUMN.get(table.columns[at]?.title) ?? kind) !== kind) continue;
      const rows = table.rows.filter((row) => (row[at]?.value ?? row[at]) === name && !row[at]?.link);
      const others = (cells) => cells.filter((_, i) => i !== at);
      // A title that starts with a count says nothing of one row.
      const caption = `In ${title}${/^(Top |First |Longest )?\d/.test(table.title) ? "" : `: ${table.title.split(/[:,]/)[0]}`}`;
      if (rows.length) drawTable(parent, { title: caption, first_rows: RELATED_ROWS, columns: others(table.columns), rows: rows.map(others) }, context);
    }
  }
}

function drawName(parent, kind, name, context) {
  const { trace } = context;
  const whole = add(parent, "p", { className: "command whole" });
  add(whole, "code", {}, trace.names[name]);
  copyButton(whole, trace.names[name], "Copy the name");
  const home = kind === "kernel" ? "kernels" : kind === "slice" ? "spans" : "ops";
  if (!trace.origins) return drawMentions(parent, kind, name, () => true, context);

  const [calls, isOwn] = [slicesOf(trace, kind, name), originsOf(trace, kind, name)];
  drawLinks(parent, [
    ...(calls.length ? [["Its calls on the timeline", { view: "timeline", mark: name, kind }]] : []),
    ...(isOwn.includes(true) ? [["In the flame graph", { view: "flame", by: kind === "kernel" ? null : kind, find: trace.names[name].slice(0, 300) }]] : []),
  ]);
  drawMentions(parent, kind, name, (view) => view === home, context);
  for (const other of Object.keys(RELATED_TITLES)) {
    if (other !== "kernel" || kind !== "kernel") drawOriginTable(parent, other, isOwn, context);
  }
  const lacks = (column) => isOwn.includes(true) && trace.origins[column].every((value) => value < 0);
  if (lacks("shape")) add(parent, "p", { className: "faint" }, "No shapes are known. In PyTorch, record with record_shapes=True.");
  if (lacks("module") && lacks("source")) add(parent, "p", { className: "faint" }, "No modules or source lines are known. In PyTorch, record with with_stack=True.");
  if (calls.length) drawCalls(parent, calls, context);
  drawMentions(parent, kind, name, (view) => view !== home && view !== "roofline", context);
}
