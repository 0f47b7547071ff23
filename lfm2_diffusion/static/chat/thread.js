import { stopJob } from "../stream/job.js";
import { Turn } from "./turn.js";

/** @typedef {{ node: HTMLElement, remove(): void, record?(): any }} Entry */

/** What one view shows, in order. It is the only record of a chat. */
export class Thread {
	/** @type {Entry[]} */ #entries = [];
	onchange = () => {};

	/** @param {Element} node @param {boolean} isChat Each turn is sent with those above it. */
	constructor(node, isChat) {
		this.node = node;
		this.isChat = isChat;
	}

	get turns() {
		return this.#entries.filter((entry) => entry instanceof Turn);
	}

	/** @template {Entry} Added @param {Added} entry */
	add(entry) {
		stopJob();
		this.#entries.push(entry);
		this.node.append(entry.node);
		entry.node.scrollIntoView({ block: "start" });
		return entry;
	}

	/** The turns that are worth storing. */
	records() {
		return this.#entries.flatMap((entry) => entry.record?.() ?? []);
	}

	clear() {
		stopJob();
		for (const entry of this.#entries.splice(0)) entry.remove();
		this.onchange();
	}

	/** Call it when a turn shows another answer. */
	changed() {
		for (const turn of this.turns) turn.markIfOutdated();
		this.onchange();
	}

	/** What the screen shows down to `turn`'s prompt, less the turns that have no answer or no longer fit. @param {Turn} turn */
	messagesFor(turn) {
		const above = this.isChat ? this.turns.slice(0, this.turns.indexOf(turn)) : [];
		/** @type {Message[]} */ let messages = [];
		for (const other of [...above, turn]) {
			const content = other.answer?.run.text;
			if (other === turn || content) messages = lastTurns([...messages, ...other.asked], other.keeps + 1);
			if (other !== turn && content) messages.push({ role: "assistant", content });
		}
		return messages;
	}
}

/** Keeps only so many of the last prompts, with their answers and any system message. @param {Message[]} messages @param {number} count */
function lastTurns(messages, count) {
	const first = messages.flatMap(({ role }, index) => (role === "user" ? [index] : [])).at(-count) ?? 0;
	return messages.filter(({ role }, index) => index >= first || role === "system");
}
