/** The result of Extract or Classify, which comes whole and has no frames. */
/** @import { Check } from "../sharing/checks.js" */
import { list, text } from "../sharing/checks.js";
import { linkTo } from "../sharing/link.js";
import { copyButton, download } from "../sharing/sharing.js";
import { failureNote } from "../stream/failures.js";
import { startJob } from "../stream/job.js";
import { exchange } from "../stream/server.js";
import { announce, button, element, iconButton, note, promptHeading, reveal } from "../ui/dom.js";

/** The format version of a saved result. */
const VERSION = 1;

/**
 * @template Request, Found
 * @typedef {object} Tool A view with a route of its own, which has the view's name.
 * @property {string} view
 * @property {string} waiting
 * @property {(draft: Draft) => Request} requestOf Lists go as they were typed: the server reads them.
 * @property {(request: Request) => Draft} draftOf
 * @property {Check} isRequest
 * @property {Check} isReply
 * @property {(request: Request, reply?: Findings<Found>) => string} titleOf
 * @property {(found: Found) => string} textOf What Copy gives.
 * @property {(reply: Findings<Found>, source: HTMLElement) => Node[]} draw It may mark the source, which holds the text.
 */

/** @type {Check} */ export const isOneText = (texts) => list(text)(texts) && texts.length === 1;

/** A list of a request, as its box would have it. @param {unknown} given */
export function typed(given) {
	if (typeof given === "string") return given;
	const isPlain = list((item) => text(item) && /^(?!.*\b(?:and|or)\b)\p{L}[\p{L}\d _]*$/iu.test(item))(given);
	return isPlain ? /** @type {string[]} */ (given).join(", ") : JSON.stringify(given);
}

/** @template {{ texts: [string] }} Request @template Found */
export class Result {
	/** @type {Findings<Found> | undefined} */ #reply;
	#found = element("div");
	#notes = element("div", { className: "notes", role: "status" });

	/** @param {Tool<Request, Found>} tool @param {Request} request */
	constructor(tool, request) {
		this.tool = tool;
		this.request = request;
		const [text] = request.texts;
		this.source = element("div", { className: "source", role: "group", ariaLabel: "Your text", tabIndex: 0 }, text);
		this.node = element(
			"article",
			"turn result",
			promptHeading(tool.titleOf(request)),
			this.source,
			this.#found,
			this.#notes,
		);
		this.#notes.append(note("This was not answered.", this.#retryButton()));
	}

	remove() {
		this.node.remove();
	}

	/** The result in the format that is saved. */
	record() {
		return { version: VERSION, view: this.tool.view, request: this.request, reply: this.#reply };
	}

	#retryButton() {
		return button("Retry", () => this.start());
	}

	async start() {
		const { signal, finish } = startJob();
		const status = element("p", "remark");
		/** @param {string} text */ const say = (text) => status.replaceChildren(text || this.tool.waiting);
		this.#notes.replaceChildren(status);
		for await (const reply of exchange(`api/${this.tool.view}`, () => this.request, signal, say)) {
			if (reply.results) {
				this.show(reply);
				announce(this.tool.textOf(reply.results[0]));
			} else this.#notes.replaceChildren(failureNote(reply, this.#retryButton()));
		}
		finish();
		reveal(this.#reply ? this.#found : this.#notes);
	}

	/** @param {Findings<Found>} reply */
	show(reply) {
		const { tool, request } = this;
		const [{ view }, [found]] = [tool, reply.results];
		this.#reply = reply;
		this.node.firstChild?.replaceWith(promptHeading(tool.titleOf(request, reply)));
		const save = () => download(`${JSON.stringify(this.record(), null, 2)}\n`, `${view}.json`, "application/json");
		const actions = element(
			"div",
			"actions",
			copyButton("Answer", () => tool.textOf(found), this.#notes),
			copyButton("Link", () => linkTo({ view, model: reply.model, request }), this.#notes),
			iconButton("download", "Download result", save),
		);
		this.#found.replaceChildren(...tool.draw(reply, this.source), element("div", "tools", actions));
		this.#notes.replaceChildren();
	}
}

/** Throws an error that names the cause. @param {any} saved @param {Tool<any, any>[]} tools */
export function readResult(saved, tools) {
	if (!saved) throw new Error("it is damaged or cut short");
	const { version, view, request, reply } = saved;
	const tool = tools.find((tool) => tool.view === view);
	if (view && version !== VERSION) throw new Error(`it has version ${version}, and this page reads version ${VERSION}`);
	if (!tool) throw new Error("it is no saved run or result");
	if (!tool.isRequest(request)) throw new Error('it has no valid "request"');
	if (reply && !(text(reply.model) && Array.isArray(reply.results) && tool.isReply(reply)))
		throw new Error('it has no valid "reply"');
	const result = new Result(tool, request);
	if (reply) result.show(reply);
	return result;
}
