// Draws one tree to fit the page, and the transcript of one of its paths.

const ROW = 28, BOX_HEIGHT = 22, CHARACTER = 6.7, MARGIN = 5;
// A turn's column is as wide as the page allows, within these bounds. From `roomy` on, it has space for H.
const COLUMN = { narrowest: 26, roomy: 165, widest: 260 };
const GAP = { narrow: 12, roomy: 54 };

const isKnown = (x) => x !== null && x !== undefined;
const fixed = (x) => (!isKnown(x) ? "none" : Math.abs(x) < 1e4 ? x.toFixed(2) : rounded(x, 3));
const signed = (x) => (x > 0 ? "+" : "") + fixed(x);
const rewardText = (node) => (isKnown(node.reward) ? rounded(node.reward, 3) : "none");

// Returns the nodes depth first, and those that end a path. Each of the latter has a row of its own.
// A node gets its `children`, its `path` from the root, the `rows` that it spans and its height `y`.
function arrange(tree) {
  const byNumber = new Map(tree.nodes.map((node) => [node.id, { ...node, children: [] }]));
  for (const node of byNumber.values()) byNumber.get(node.parent)?.children.push(node);
  const nodes = [], ends = [];

  function place(node, above) {
    nodes.push(node);
    node.path = [...above, node];
    node.isEnd = !node.children.length || isKnown(node.reward);
    const first = ends.length;
    if (node.isEnd) ends.push(node);
    for (const child of node.children) place(child, node.path);
    node.rows = { first, last: ends.length - 1 };
    node.y = node.isEnd ? ROW * (first + 0.7) : (node.children[0].y + node.children.at(-1).y) / 2;
  }

  place([...byNumber.values()].find((node) => node.parent === null), []);
  return { nodes, ends };
}

// Gives each node its `x` and `width`. Returns the width of the whole, and whether there is space for H.
function fit(nodes, available) {
  const depth = Math.max(1, ...nodes.map((node) => node.path.length - 1));
  const rootWidth = available / depth > 100 ? 54 : 14;
  const share = Math.floor((available - rootWidth - 2 * MARGIN) / depth);
  const column = Math.min(Math.max(share, COLUMN.narrowest), COLUMN.widest);
  const isRoomy = column >= COLUMN.roomy;
  const gap = isRoomy ? GAP.roomy : GAP.narrow;
  for (const node of nodes) {
    const isRoot = node.parent === null;
    node.x = MARGIN + (isRoot ? 0 : rootWidth + gap + column * (node.path.length - 2));
    node.width = isRoot ? rootWidth : column - gap;
  }
  return { width: 2 * MARGIN + rootWidth + column * depth, isRoomy };
}

// What a turn did, without its reasoning and its tags.
function gist(node) {
  const text = node.parts.filter((part) => part.sampled).map((part) => part.text).join("");
  const action = text.split("</think>").at(-1).replace(/\\boxed\{(.*)\}/s, "$1").replace(/<\/[^<>]*>|<\|[^<>]*>/g, "");
  return action.replace(/<(\w+)>/g, "$1 ").replace(/\s+/g, " ").trim().slice(0, 200);
}

// As much of a turn's advantage and gist as its box holds. The narrowest show only the advantage's sign.
function boxText(node) {
  const room = Math.max(Math.floor((node.width - 7) / CHARACTER), 1);
  if (node.parent === null) return room >= "prompt".length ? "prompt" : "";
  const advantage = signed(node.advantage);
  if (room < advantage.length) return node.advantage > 0 ? "+" : node.advantage < 0 ? "-" : "";
  if (room < advantage.length + 4) return advantage;
  const text = `${advantage} ${node.role ? node.role + ": " : ""}${gist(node)}`;
  return text.length > room ? text.slice(0, room - 1) + "…" : text;
}

function branchText(node) {
  return `H ${fixed(node.children.reduce((sum, child) => sum + child.entropy, 0) / node.children.length)}`;
}

function facts(node) {
  const branching = node.children.length > 1 ? [branchText(node)] : [];
  if (node.parent === null) return ["Prompt", ...branching];
  const found = [`Turn ${node.path.length - 1}`, `advantage ${signed(node.advantage)}`];
  if (node.role) found.splice(1, 0, node.role);
  found.push(`value ${fixed(node.value)}`, `entropy ${fixed(node.entropy)}`);
  if (node.fresh) found.push("new context");
  if (node.turn_reward) found.push(`turn reward ${fixed(node.turn_reward)}`);
  if (isKnown(node.call_reward)) found.push(`call reward ${fixed(node.call_reward)}`);
  if (node.isEnd) found.push(`reward ${rewardText(node)}`);
  return [...found, ...branching];
}

// The rewards have a column of their own, which stays in view if a deep tree must scroll.
function drawRewards(ends, height) {
  const labels = ends.map((node) => `R ${rewardText(node)}`);
  const width = MARGIN + Math.ceil(CHARACTER * Math.max(...labels.map((label) => label.length)));
  const svg = add(byId("rewards"), "svg", { width, height, "aria-hidden": true });
  ends.forEach((node, row) => {
    node.rewardLabel = add(svg, "text", { class: "reward", x: MARGIN, y: node.y + 4 }, labels[row]);
  });
}

function drawBox(svg, node, largestAdvantage) {
  node.box = add(svg, "g", { class: "node", role: "treeitem", "aria-level": node.path.length, "data-id": node.id });
  add(node.box, "title", {}, [facts(node).join(" · "), gist(node)].join("\n").trim());
  const light = 100 - (node.parent === null ? 0 : (32 * Math.abs(node.advantage)) / largestAdvantage);
  const fill = `hsl(${node.advantage > 0 ? "205 75%" : "22 85%"} ${light}%)`;
  add(node.box, "rect", { x: node.x, y: node.y - BOX_HEIGHT / 2, width: node.width, height: BOX_HEIGHT, rx: 4, fill });
  add(node.box, "text", { x: node.x + 4, y: node.y + 4 }, boxText(node));
}

// Returns what `arrange` does. Each node also gets its `box`, a turn its `edge`, and an end its `rewardLabel`.
function drawTree(tree) {
  const { nodes, ends } = arrange(tree);
  const turns = nodes.slice(1);
  const height = ROW * (ends.length + 0.5);
  byId("turns").replaceChildren();
  byId("rewards").replaceChildren();
  drawRewards(ends, height);
  const { width, isRoomy } = fit(nodes, byId("drawing").clientWidth - byId("rewards").offsetWidth - 1);
  const svg = add(byId("turns"), "svg", { width, height, role: "tree", "aria-label": "Turns" });
  const lines = add(svg, "g", { "aria-hidden": true });
  for (const node of ends) add(lines, "path", { class: "guide", d: `M${node.x + node.width} ${node.y}H${width}` });
  for (const node of turns) {
    const parent = node.path.at(-2);
    const d = `M${parent.x + parent.width} ${parent.y}H${node.x - 6}V${node.y}H${node.x}`;
    node.edge = add(lines, "path", { class: "edge", d });
  }
  const largestAdvantage = Math.max(1e-6, ...turns.map((node) => Math.abs(node.advantage)));
  for (const node of nodes) {
    drawBox(svg, node, largestAdvantage);
    if (isRoomy && node.children.length > 1) {
      add(lines, "text", { class: "branch", x: node.x + node.width + 4, y: node.y - 4 }, branchText(node));
    }
  }
  return { nodes, ends };
}

// The tree is one stop for the Tab key: only the last box of the chosen path takes focus from it.
function markPath(nodes, last) {
  for (const node of nodes) {
    for (const element of [node.box, node.edge]) element?.classList.toggle("chosen", last.path.includes(node));
    node.box.setAttribute("tabindex", node === last ? 0 : -1);
    node.box.setAttribute("aria-selected", node === last);
  }
  for (const node of last.path.slice(1)) node.edge.parentNode.append(node.edge); // Above the other edges.
}

function showTask({ question, answers, failures = [] }) {
  byId("question").textContent = question + (answers.length ? `  (answer: ${answers.join(", ")})` : "");
  byId("failures").hidden = !failures.length;
  byId("failures").textContent =
    `${failures.length} episode(s) were dropped, because a tool, a world or the reward failed. The first error: ${failures[0]}`;
}

function outcome(node) {
  if (node.isEnd) return `Reward: ${rewardText(node)}. ${node.why}`.trim();
  return `${node.rows.last - node.rows.first + 1} path(s) go on from here.`;
}

function showTranscript(last) {
  byId("outcome").textContent = outcome(last);
  byId("transcript").replaceChildren();
  for (const node of last.path) {
    add(byId("transcript"), "h3", {}, facts(node).join(" · "));
    const text = add(byId("transcript"), "pre");
    for (const part of node.parts) add(text, "span", { class: part.sampled ? "trained" : "untrained" }, part.text);
  }
}
