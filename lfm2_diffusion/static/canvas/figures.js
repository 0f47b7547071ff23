/** @import { Run } from "../stream/run.js" */
import { element } from "../ui/dom.js";

/** @param {HTMLElement} node @param {Run} run */
export function drawFigures(node, run) {
	const { tokens, passes, perPass, perSecond } = run.figures;
	const figures = [
		[`${tokens}`, tokens === 1 ? "token" : "tokens"],
		[`${passes}`, passes === 1 ? "pass" : "passes"],
		[perPass.toFixed(2), "tokens a pass"],
		[perSecond.toFixed(1), "tokens a second"],
	];
	const items = figures.map(([value, unit]) => element("li", {}, element("b", {}, value), ` ${unit}`));
	// An edit may only have taken words away.
	node.replaceChildren(...(!passes ? [] : tokens || !run.done ? items : [items[1]]));
}

/** What a run that has not begun is waiting for. @param {Run} run */
export function waitingText(run) {
	if (run.ended) return "";
	if (run.status || run.frames.length > 1) return run.status;
	const place = run.first?.queue;
	if (!place) return run.first ? "Reading the prompt…" : "Waiting to start…";
	return place === 1 ? "Queued: you are next." : `Queued: number ${place} in line.`;
}
