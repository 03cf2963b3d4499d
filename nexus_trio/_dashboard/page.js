// Draws a `View` (view.py). The job's text reaches the page only as text nodes and attributes.
// Plotly reads markup in its labels, so it is given nothing but numbers and our own words.
"use strict";

const FEW_RANKS = 12; // With more, the table shows the notable ones under a map of all.
const MOST_COLUMNS = 4; // Of charts.
const CURVES = { loss: "Loss", samples: "Samples a second" };
const MORE_CURVES = { lr: "Learning rate", grad_norm: "Gradient norm" };
const TIMES = ["loading", "computing", "waiting"];

const plots = new Map(); // Each chart's card, by its key.
let current = null;
let showsAllRanks = false;

// Elements and words

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const titled = (made, title) => Object.assign(made, { title });
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const whole = (number) => Math.round(number).toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const clock = (time) => new Date(1000 * time).toLocaleTimeString("en-GB");
const orBlank = (value, format) => (value == null ? "" : format(value));

function short(number) {
  if (Math.abs(number) >= 1000 && Math.abs(number) < 1e9) return whole(number);
  const rounded = Number(number.toPrecision(4));
  return rounded && Math.abs(rounded) < 1e-3 ? rounded.toExponential(2) : String(rounded);
}

const rate = (number) => (number >= 100 ? whole(number) : number.toPrecision(3));

function duration(seconds) {
  if (seconds < 59.5) return `${seconds.toFixed(seconds < 9.95 ? 1 : 0)} s`;
  const minutes = Math.floor(Math.round(seconds) / 60);
  if (minutes < 60) return `${minutes} min ${Math.round(seconds) % 60} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(count, 1)) / 3));
  return `${Number((count / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function bar(shares) {
  const parts = Object.entries(shares).map(([name, share]) => {
    const part = element("span", name);
    part.style.width = `${100 * share}%`;
    return part;
  });
  const words = Object.entries(shares).map(([name, share]) => `${name} ${percent(share)}`);
  return titled(element("div", "bar", ...parts), words.join(", "));
}

// The top of the page

function drawHeading({ status, is_live, time }) {
  const hosts = new Set(status.ranks.map((rank) => rank.host).filter(Boolean)).size;
  const facts = [
    status.id && `job ${status.id}`,
    status.name,
    hosts && `${status.is_elastic ? "elastic" : "fixed"} world on ${hosts} host${hosts > 1 ? "s" : ""}`,
    duration(status.seconds),
  ];
  document.title = `${status.script} · nexus-trio`;
  byId("script").textContent = status.script;
  byId("about").textContent = facts.filter(Boolean).join(" · ");
  showConnection(is_live ? "live" : "ended", is_live ? "live" : new Date(1000 * time).toLocaleString());
  Object.assign(byId("verdict"), { className: status.verdict.kind, textContent: status.verdict.text });
}

function showConnection(kind, text) {
  Object.assign(byId("connection"), { className: `dot ${kind}`, textContent: text });
}

function drawTiles({ status, history, is_live }) {
  const tile = (label, value, note) =>
    element("div", "card", element("div", "muted", label), element("div", "value", value), note);
  const note = (text) => element("div", "muted", text);
  const count = (kind) => history.marks.filter((mark) => mark.kind === kind).length;
  const tiles = [];
  if (status.training) {
    const { step, total_steps: total, epoch, epochs, loss, throughput, seconds_left, samples } = status.training;
    const share = total ? Math.min(1, step / total) : null;
    const saved = history.marks.findLast((mark) => mark.kind === "checkpoint");
    tiles.push(
      total
        ? tile(`Step ${whole(step)} of ${whole(total)}`, percent(share), bar({ computing: share }))
        : tile("Step", whole(step), note("")),
      tile(
        is_live ? "Time left" : "Time",
        (is_live ? orBlank(seconds_left, duration) : duration(status.seconds)) || "–",
        note(`epoch ${epoch + 1}${epochs ? ` of ${epochs}` : ""}`),
      ),
      tile("Loss", orBlank(loss, short) || "–", note(saved ? `saved near step ${whole(saved.step)}` : "")),
      tile("Samples a second", orBlank(throughput, rate) || "–", note(`${whole(samples)} so far`)),
    );
  }
  tiles.push(tile("Ranks", whole(status.ranks.length), note(`${count("loss")} gone, ${count("join")} joined`)));
  byId("tiles").replaceChildren(...tiles);
}

// Charts

function layout(more) {
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: true };
  return {
    margin: { l: 8, r: 4, t: 4, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: colour("muted"), size: 11, family: getComputedStyle(document.body).fontFamily },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    showlegend: false,
    uirevision: "kept", // A viewer's zoom outlasts the updates.
    ...more,
    xaxis: { ...axis, showgrid: false, ...more.xaxis },
    yaxis: { ...axis, ...more.yaxis },
  };
}

const OPTIONS = { displayModeBar: false, responsive: true };

/** The curve of samples is cumulative. A few points together smooth out the jitter of single steps. */
function rates(points) {
  const stride = Math.ceil(points.length / 40);
  const kept = points.filter((_, place) => place % stride === 0);
  return kept.slice(1).flatMap(([time, step, samples], place) => {
    const [before, , earlier] = kept[place];
    return time > before && samples >= earlier ? [[time, step, (samples - earlier) / (time - before)]] : [];
  });
}

function drawChart(key, title, points, marks) {
  if (!plots.has(key)) {
    const heading = element("h2", "", titled(element("span", "name", title), title), element("span", "last"));
    plots.set(key, byId("charts").appendChild(element("div", "card", heading, element("div", "plot"))));
  }
  const card = plots.get(key);
  const values = points.map((point) => point[2]);
  const date = (time) => new Date(1000 * time);
  const saves = marks.filter((mark) => mark.kind === "checkpoint");
  const changes = marks.filter((mark) => mark.kind === "loss" || mark.kind === "join");
  const isSteep = key !== "samples" && Math.min(...values) > 0 && Math.max(...values) > 30 * Math.min(...values);
  card.querySelector(".last").textContent = (key === "samples" ? rate : short)(values.at(-1));
  const curve = {
    x: points.map((point) => date(point[0])),
    y: values,
    customdata: points.map((point) => Math.round(point[1])),
    mode: points.length < 20 ? "lines+markers" : "lines",
    line: { color: colour("accent"), width: 1.8 },
    hovertemplate: "%{y:.4~g} at step %{customdata:,}<extra></extra>",
  };
  const checkpoints = {
    x: saves.map((mark) => date(mark.time)),
    y: saves.map(() => 0.03),
    yaxis: "y2",
    mode: "markers",
    marker: { symbol: "triangle-up", size: 7, color: colour("muted") },
    hovertemplate: "checkpoint<extra></extra>",
  };
  const shapes = changes.map((mark) => ({
    type: "line",
    x0: date(mark.time),
    x1: date(mark.time),
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: colour(mark.kind === "loss" ? "bad" : "good"), width: 1.3, dash: "dot" },
  }));
  const axes = {
    xaxis: { type: "date", nticks: 5, tickformatstops: [{ dtickrange: [null, 59999], value: "%X" }] },
    yaxis: isSteep ? { type: "log", dtick: 1, tickformat: "~g" } : { nticks: 5, rangemode: key === "samples" ? "tozero" : "normal" },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
  return () => Plotly.react(card.querySelector(".plot"), [curve, checkpoints], layout({ ...axes, shapes }), OPTIONS);
}

function drawCharts({ history: { curves, scalars, marks } }) {
  const known = (titles) => Object.entries(titles).map(([key, title]) => [key, title, curves[key] ?? []]);
  const wanted = [
    ...known(CURVES).map(([key, title, points]) => [key, title, key === "samples" ? rates(points) : points]),
    ...Object.entries(scalars).map(([name, points]) => [`scalar ${name}`, name, points]),
    ...known(MORE_CURVES).filter(([, , points]) => points.some((each) => Math.abs(each[2] / points[0][2] - 1) > 1e-9)),
  ].filter(([, , points]) => points.length);
  const keys = wanted.map(([key]) => key);
  const cards = keys.length + 1; // With that of the events.
  byId("history").style.setProperty("--columns", Math.ceil(cards / Math.ceil(cards / MOST_COLUMNS)));
  if (JSON.stringify(keys) !== JSON.stringify([...plots.keys()])) { // The others' widths change too.
    for (const card of plots.values()) Plotly.purge(card.querySelector(".plot"));
    plots.clear();
    byId("charts").replaceChildren();
  }
  const drawings = wanted.map((chart) => drawChart(...chart, marks));
  for (const draw of drawings) draw(); // Only now has each card its width.
}

// Ranks

function sharesOf(rank) {
  if (rank.pace) return Object.fromEntries(TIMES.map((name) => [name, rank.pace[name]]));
  return rank.waiting_share == null ? {} : { computing: 1 - rank.waiting_share, waiting: rank.waiting_share };
}

/** A rank that computes in its event loop is blocked as a matter of course. */
const nameState = (rank) => (rank.state === "blocked" ? "running" : rank.state);

function doing(rank) {
  if (rank.detail) return rank.detail;
  if (rank.state !== "waiting") return rank.where ?? "";
  const others = rank.waiting_for;
  const whom = others.length > 3 ? `${others.length} ranks` : `rank ${others.join(", ")}`;
  return `${duration(rank.seconds)}${others.length ? ` for ${whom}` : ""} in ${rank.call}`;
}

function drawRanks({ status: { ranks, verdict, training }, cpu, is_live }) {
  const culprits = new Set(verdict.ranks);
  const columns = [
    ["Rank", "number", (rank) => rank.rank],
    ranks.some((rank) => rank.host) && ["Host", "", (rank) => element("span", "", `${rank.host} `, element("span", "muted", `pid ${rank.pid}`))],
    is_live && ["State", "", (rank) => element("span", `dot ${rank.state}`, nameState(rank))],
    is_live && ["", "doing muted", (rank) => titled(element("span", "", doing(rank)), doing(rank))],
    ["Time", is_live ? "" : "doing", (rank) => bar(sharesOf(rank))],
    training && ["Samples/s", "number", (rank) => orBlank(rank.pace?.speed, rate)],
    is_live && ["CPU", "number", (rank) => orBlank(cpu[rank.rank], percent)],
    is_live && ["Memory", "number", (rank) => orBlank(rank.memory, bytes)],
  ].filter(Boolean);
  const isMany = ranks.length > FEW_RANKS;
  const notability = (rank) => 2 * culprits.has(rank.rank) + 1 - (sharesOf(rank).waiting ?? 0);
  const notable = ranks.toSorted((a, b) => notability(b) - notability(a)).slice(0, FEW_RANKS / 2);
  const row = (rank) =>
    element("tr", culprits.has(rank.rank) ? "culprit" : "", ...columns.map(([, kind, read]) => element("td", kind, read(rank))));
  byId("ranks-head").replaceChildren(element("tr", "", ...columns.map(([name, kind]) => element("th", kind, name))));
  byId("ranks").replaceChildren(...(isMany && !showsAllRanks ? notable : ranks).map(row));
  byId("legend").replaceChildren(...TIMES.slice(training ? 0 : 1).map((name) => element("span", `dot ${name}`, name)));
  byId("map").replaceChildren(...(isMany ? ranks.map((rank) => cell(rank, culprits)) : []));
  byId("map").hidden = byId("all-ranks").hidden = !isMany;
  byId("all-ranks").textContent = showsAllRanks ? "Show only those that wait least" : `Show all ${ranks.length} ranks`;
}

/** The less a rank waits, the stronger its colour. */
function cell(rank, culprits) {
  const { waiting } = sharesOf(rank);
  const kind = waiting == null ? rank.state : culprits.has(rank.rank) ? "culprit" : "computing";
  const made = element("span", kind);
  if (kind === "computing") made.style.opacity = 1 - 0.8 * waiting;
  return titled(made, `rank ${rank.rank} on ${rank.host}: ${nameState(rank)} ${doing(rank)}`);
}

// Traffic and events

function drawTraffic({ traffic }) {
  byId("traffic-card").hidden = traffic.length < 2;
  if (traffic.length < 2) return;
  const total = traffic.flat().reduce((sum, each) => sum + each, 0);
  const gap = traffic.length <= 32 ? 2 : 0;
  const ticks = traffic.length <= 8 ? { dtick: 1 } : { nticks: 6 };
  const heatmap = {
    type: "heatmap",
    z: traffic,
    zmin: 0,
    zmax: Math.max(1, ...traffic.map((row) => Math.max(...row))),
    xgap: gap,
    ygap: gap,
    colorscale: [[0, colour("faint")], [1, colour("accent")]],
    colorbar: { thickness: 8, outlinewidth: 0, tickformat: "~s", ticksuffix: "B/s", nticks: 4 },
    hovertemplate: "rank %{y} to rank %{x}: %{z:.3~s}B/s<extra></extra>",
  };
  const axes = {
    xaxis: { ...ticks, ticks: "", title: { text: "to", standoff: 2 } },
    yaxis: { ...ticks, ticks: "", title: { text: "from", standoff: 4 }, autorange: "reversed", showgrid: false },
  };
  byId("traffic-total").textContent = `${bytes(total)}/s`;
  const height = Math.min(380, 90 + 18 * traffic.length); // About that of the table beside it.
  byId("traffic").style.height = `${height}px`;
  Plotly.react(byId("traffic"), [heatmap], layout({ ...axes, height }), OPTIONS);
}

function drawEvents({ history: { marks } }) {
  const saves = marks.filter((mark) => mark.kind === "checkpoint").slice(-3); // Or they would bury the rest.
  const shown = marks.filter((mark) => mark.kind !== "checkpoint" || saves.includes(mark));
  const line = (mark) => {
    const text = mark.kind === "checkpoint" ? `saved near step ${whole(mark.step)}` : mark.text;
    return element("li", "", element("span", "muted", clock(mark.time)), titled(element("span", `dot ${mark.kind}`, text), mark.text));
  };
  byId("events-card").hidden = !shown.length;
  byId("events").replaceChildren(...shown.toReversed().map(line));
}

// Keeping up

function draw(view) {
  current = view;
  for (const part of [drawHeading, drawTiles, drawRanks, drawEvents, drawCharts, drawTraffic]) part(view);
}

async function follow() {
  const token = new URLSearchParams(location.search).get("token");
  try {
    const response = await fetch("view", { headers: { Authorization: `Bearer ${token}` } });
    draw(await response.json());
  } catch (error) {
    showConnection("lost", "the dashboard does not answer");
    console.warn(error);
  }
  setTimeout(follow, 1000);
}

byId("all-ranks").addEventListener("click", () => {
  showsAllRanks = !showsAllRanks;
  drawRanks(current);
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => current && draw(current));

const saved = JSON.parse(byId("view").textContent);
if (saved) draw(saved);
else follow();
