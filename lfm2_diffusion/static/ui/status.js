/** The server's state, and notices. */
import { byId, count, iconButton, note, percent } from "./dom.js";

/** @type {Record<string, string>} */
const STAGES = {
	starting: "Starting the model",
	downloading: "Downloading the model",
	calibrating: "Making the model faster for this computer. Only the first start takes this long",
	checking: "Checking that the faster model still answers well",
	warming: "Warming up",
	stopping: "The server is stopping. Waiting for it to come back",
	failed: "The model did not load.",
	unreachable: "The server cannot be reached. Trying again",
};

/** @type {Set<string>} */
const shown = new Set();

/** A note at the top of the page that stays until dismissed. @param {string} text @param {Node[]} actions */
export function notify(text, ...actions) {
	const node = notice(text, () => shown.delete(text), actions);
	node?.scrollIntoView({ block: "nearest" });
	return node;
}

/** What the server repeats with each look is told once, and moves nothing. @param {string} text */
export const mention = (text) => notice(text, () => {}, []);

/** @param {string} text @param {() => void} ondismiss @param {Node[]} actions */
function notice(text, ondismiss, actions) {
	if (shown.has(text)) return undefined;
	shown.add(text);
	const node = note(
		text,
		...actions,
		iconButton("close", "Dismiss", () => node.dispatchEvent(new Event("dismiss"))),
	);
	node.addEventListener("dismiss", () => {
		ondismiss();
		node.remove();
	});
	byId("notices").append(node);
	return node;
}

/** @param {Model | Loading} state */
export function showStatus(state) {
	if (state.notice) mention(state.notice);
	byId("loading").hidden = "model" in state;
	if ("model" in state) {
		if (state.warning) mention(state.warning);
		const way = state.modes.includes("diffusion") ? "" : " · writes from the left";
		byId("model").textContent = `${state.model}${way} · ${state.backend} · ${count(state.threads, "thread")}`;
		return;
	}
	const text = state.stage === "failed" ? `${STAGES.failed} ${state.error}` : (STAGES[state.stage] ?? STAGES.starting);
	if (byId("stage").textContent !== text) byId("stage").textContent = text;
	const bar = byId("progress");
	bar.hidden = state.stage === "failed";
	byId("loading").classList.toggle("failure", bar.hidden);
	const share = bar.hidden ? null : (state.progress ?? null);
	byId("percent").textContent = share === null ? "" : percent(share);
	if (share === null) bar.removeAttribute("value");
	else bar.setAttribute("value", String(share));
}
