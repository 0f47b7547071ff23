/** Share links, version 1. The request travels in the fragment, which no server or proxy logs. */
/** @import { Run } from "./run.js" */
import { isCanvas, isChat, parseObject } from "./saved-run.js";
import { Refusal } from "./server.js";
import { notify } from "./status.js";

const VERSION = "1";

/** @param {Run} run */
export function linkTo(run) {
	const fields = new URLSearchParams({ v: VERSION, request: JSON.stringify(run.ask), model: run.first?.model ?? "" });
	return new URL(`#${fields}`, location.href).href;
}

/** Returns nothing for a fragment that is no share link, and throws for one that is broken. @param {string} fragment */
export function readLink(fragment) {
	const fields = new URLSearchParams(fragment.slice(1));
	const version = fields.get("v");
	if (version === null) return undefined;
	if (version !== VERSION) throw new Error(`it has version ${version}, and this page reads version ${VERSION}`);
	const ask = parseObject(fields.get("request") ?? "");
	const model = fields.get("model");
	const isWhole = isChat(ask?.messages) && isCanvas(ask.canvas) && (model || !ask.canvas?.some(Number.isInteger));
	if (!isWhole) throw new Error("it is damaged or cut short");
	// A link with settings but no tolerance was answered without verification.
	return { ask: /** @type {Ask} */ ("threshold" in ask ? { tolerance: 0, ...ask } : ask), model };
}

/** @param {{ ask: Ask, model: string | null }} link @param {Model} served */
export function askOf({ ask, model }, { model: name, limits }) {
	if (model === name) return ask;
	if (ask.canvas?.some(Number.isInteger))
		throw new Refusal(`it edits an answer by ${model}, and this server runs ${name}`);
	const made = model ? `was made with ${model}` : "is cut short, and does not name its model";
	notify(`This link ${made}. This server runs ${name}, so the answer may differ.`);
	return limits.tolerance[1] ? ask : { ...ask, tolerance: 0 };
}
