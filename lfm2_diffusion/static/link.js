/** Share links, version 1. The request travels in the fragment, which no server or proxy logs. */
/** @import { Run } from "./run.js" */
import { isCanvas, isChat, parseObject } from "./saved-run.js";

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
	if (!isChat(ask?.messages) || !isCanvas(ask.canvas)) throw new Error("it is damaged or cut short");
	// A link with settings but no tolerance was answered without proofreading.
	return { ask: /** @type {Ask} */ ("threshold" in ask ? { tolerance: 0, ...ask } : ask), model: fields.get("model") };
}
