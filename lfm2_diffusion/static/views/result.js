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
 * @property {(draft: Draft) => Request} requestOf Throws a `Refusal` that says what is lacking.
 * @property {(request: Request) => Draft} draftOf
 * @property {Check} isRequest
 * @property {Check} isFound
 * @property {(request: Request) => string} titleOf
 * @property {(found: Found) => string} textOf What Copy gives.
 * @property {(found: Found, source: HTMLElement) => Node[]} draw It may mark the source, which holds the text.
 */

/** @type {Check} */ export const isOneText = (texts) => list(text)(texts) && texts.length === 1;

/** @template {{ texts: [string] }} Request @template Found */
export class Result {
	/** @type {{ model: string, results: Found[] } | undefined} */ #reply;
	#found = element("div");
	#notes = element("div", { className: "notes", role: "status" });

	/** @param {Tool<Request, Found>} tool @param {Request} request */
	constructor(tool, request) {
		this.tool = tool;
		this.request = request;
		const [text] = request.texts;
		this.source = element("div", { className: "source", role: "group", ariaLabel: "Your text", tabIndex: 0 }, text);
		const heading = promptHeading(tool.titleOf(request));
		this.node = element("article", "turn result", heading, this.source, this.#found, this.#notes);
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

	/** @param {{ model: string, results: Found[] }} reply */
	show(reply) {
		const { tool, request } = this;
		const [{ view }, [found]] = [tool, reply.results];
		this.#reply = reply;
		const save = () => download(`${JSON.stringify(this.record(), null, 2)}\n`, `${view}.json`, "application/json");
		const actions = element(
			"div",
			"actions",
			copyButton("Answer", () => tool.textOf(found), this.#notes),
			copyButton("Link", () => linkTo({ view, model: reply.model, request }), this.#notes),
			iconButton("download", "Download result", save),
		);
		this.#found.replaceChildren(...tool.draw(found, this.source), element("div", "tools", actions));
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
	if (reply && !(text(reply.model) && tool.isFound(reply.results?.[0]))) throw new Error('it has no valid "reply"');
	const result = new Result(tool, request);
	if (reply) result.show(reply);
	return result;
}
