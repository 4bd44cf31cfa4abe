// Text from models and tools enters the page only through `textContent`.
"use strict";

const BOX = { width: 168, height: 22, characters: 19 }, COLUMN = 226, ROW = 28;
const byId = (id) => document.getElementById(id);
const fixed = (x) => (x === null ? "none" : x.toFixed(2));
const signed = (x) => (x > 0 ? "+" : "") + fixed(x);

function add(parent, tag, attributes = {}, text = "") {
  const namespace = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const element = parent.appendChild(document.createElementNS(namespace, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// Returns the nodes depth first, each with its children, its path from the root, and its place.
function layOut(tree) {
  const nodes = new Map(tree.nodes.map((node) => [node.id, { ...node, children: [] }]));
  for (const node of nodes.values()) nodes.get(node.parent)?.children.push(node);
  const ordered = [];
  let rows = 0;
  (function place(node, above) {
    ordered.push(node);
    node.path = [...above, node];
    node.x = above.length ? 116 + COLUMN * (above.length - 1) : 0;
    node.width = above.length ? BOX.width : 58;
    node.children.forEach((child) => place(child, node.path));
    node.y = node.children.length ? (node.children[0].y + node.children.at(-1).y) / 2 : ROW * (rows++ + 0.7);
  })([...nodes.values()].find((node) => node.parent === null), []);
  return { nodes: ordered, rows };
}

// What a turn did, without its reasoning and its tags.
function gist(node) {
  const text = node.parts.filter((part) => part.sampled).map((part) => part.text).join("");
  const action = text.split("</think>").at(-1).replace(/\\boxed\{(.*)\}/s, "$1").replace(/<\/[^<>]*>|<\|[^<>]*>/g, "");
  const words = action.replace(/<(\w+)>/g, "$1 ").replace(/\s+/g, " ").trim();
  return words.length > BOX.characters ? words.slice(0, BOX.characters - 1) + "…" : words;
}

function drawTree(tree) {
  const { nodes, rows } = layOut(tree), turns = nodes.slice(1);
  const largest = Math.max(1e-6, ...turns.map((node) => Math.abs(node.advantage)));
  byId("question").textContent = tree.question + (tree.answers.length ? `  (answer: ${tree.answers.join(", ")})` : "");
  byId("drawing").replaceChildren();
  const width = Math.max(...nodes.map((node) => node.x + node.width)) + 70;
  const svg = add(byId("drawing"), "svg", { width, height: ROW * (rows + 0.5) });
  for (const node of turns) {
    const parent = node.path.at(-2), from = parent.x + parent.width;
    const d = `M${from} ${parent.y}H${node.x - 8}V${node.y}H${node.x}`;
    node.edge = add(svg, "path", { class: "edge", d });
  }
  for (const node of nodes) {
    const isRoot = node.parent === null, right = node.x + node.width + 3;
    node.box = add(svg, "g", { class: "node", tabindex: 0, role: "button", "data-id": node.id });
    const light = 100 - (isRoot ? 0 : (32 * Math.abs(node.advantage)) / largest);
    const fill = `hsl(${node.advantage > 0 ? "205 75%" : "22 85%"} ${light}%)`;
    add(node.box, "rect", { x: node.x + 1, y: node.y - BOX.height / 2, width: node.width, height: BOX.height, rx: 4, fill });
    add(node.box, "text", { x: node.x + 6, y: node.y + 4 }, isRoot ? "prompt" : `${signed(node.advantage)} ${gist(node)}`);
    if (node.children.length > 1) {
      const entropy = node.children.reduce((sum, child) => sum + child.entropy, 0) / node.children.length;
      add(svg, "text", { class: "branch", x: right, y: node.y - 4 }, `H ${fixed(entropy)}`);
    }
    if (node.reward !== null) {
      const y = node.y + (node.children.length ? 14 : 4);
      add(svg, "text", { class: "reward", x: right + 3, y }, `R ${+node.reward.toFixed(3)}`);
    }
    node.box.onclick = () => showPath(nodes, node);
    node.box.onkeydown = (event) => event.key === "Enter" && showPath(nodes, node);
  }
  showPath(nodes, turns.reduce((best, node) => ((node.reward ?? -Infinity) > (best.reward ?? -Infinity) ? node : best)));
}

function showPath(nodes, last) {
  for (const node of nodes) {
    for (const element of [node.box, node.edge]) element?.classList.toggle("chosen", last.path.includes(node));
  }
  last.path.slice(1).forEach((node) => node.edge.parentNode.insertBefore(node.edge, nodes[0].box));
  byId("transcript").replaceChildren();
  last.path.forEach((node, turn) => {
    const facts = [`Turn ${turn}`, `advantage ${signed(node.advantage)}`, `value ${fixed(node.value)}`, `entropy ${fixed(node.entropy)}`];
    if (node.fresh) facts.push("new context");
    if (node.turn_reward) facts.push(`turn reward ${fixed(node.turn_reward)}`);
    if (node.reward !== null) facts.push(`reward ${fixed(node.reward)}`);
    if (node.end) facts.push(node.end);
    add(byId("transcript"), "h3", {}, turn ? facts.join(" · ") : "Prompt");
    const text = add(byId("transcript"), "pre");
    for (const part of node.parts) add(text, "span", { class: part.sampled ? "trained" : "untrained" }, part.text);
  });
}

function offer(id, items, name, first, onChoice) {
  byId(id).replaceChildren(...items.map((item, i) => new Option(name(item, i))));
  byId(id).selectedIndex = first;
  (byId(id).onchange = () => onChoice(items[byId(id).selectedIndex]))();
}

// The viewer opens on the tree that shows the most: different rewards, and many branch points.
function interest(tree) {
  const rewards = new Set(tree.nodes.map((node) => node.reward).filter((x) => x !== null));
  const parents = tree.nodes.map((node) => node.parent);
  return (rewards.size > 1) * (1 + new Set(parents.filter((id, i) => parents.indexOf(id) < i)).size);
}
const lastBest = (scores) => scores.lastIndexOf(Math.max(...scores));

function showRun(run) {
  byId("coverage").textContent = `${run.steps.length} of ${run.recorded} recorded steps`;
  const first = lastBest(run.steps.map((step) => Math.max(...step.trees.map(interest))));
  offer("step", run.steps, (step) => step.step, first, (step) =>
    offer("tree", step.trees, (_, i) => i + 1, lastBest(step.trees.map(interest)), drawTree));
}

if (byId("run")) offer("run", JSON.parse(byId("data").textContent), (run) => run.name, 0, showRun);

if (byId("axis")) {
  byId("axis").onchange = () =>
    document.querySelectorAll(".charts").forEach((charts, i) => (charts.hidden = i !== byId("axis").selectedIndex));
  for (const box of document.querySelectorAll(".arm input")) {
    box.onchange = () =>
      document.querySelectorAll(`[data-arm="${box.value}"]`).forEach((line) => line.toggleAttribute("hidden", !box.checked));
  }
}
