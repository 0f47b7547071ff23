/** The chat in the browser's storage, version 1. */
/** @import { Thread } from "./thread.js" */
import { Run } from "./run.js";
import { isChat, ndjson, parseObject, parseRun, UNFINISHED } from "./saved-run.js";
import { notify } from "./status.js";
import { Turn } from "./turn.js";

const VERSION = 1;
const KEY = `lfm2-diffusion chat ${location.pathname}`;

/** A tab reloads its own chat, and a new tab opens the latest. A frame may be denied both. */
function stores() {
	try {
		return [sessionStorage, localStorage];
	} catch {
		return [];
	}
}

export function forgetChat() {
	for (const store of stores()) store.removeItem(KEY);
}

/** Restores the chat, and stores it from now on. What cannot be read is left until it is cleared. @param {Thread} chat */
export function keepChat(chat) {
	const stored = () => stores().flatMap((store) => store.getItem(KEY) ?? [])[0];
	let unreadable = false;
	try {
		if (stored()) restore(chat, parseObject(stored()));
	} catch (error) {
		unreadable = true;
		notify(`The stored chat cannot be opened: ${/** @type {Error} */ (error).message}. New chat clears it.`);
	}
	chat.onchange = () => {
		unreadable &&= Boolean(stored());
		if (unreadable || !chat.turns.length) return;
		const text = JSON.stringify({ version: VERSION, turns: chat.turns.map(record) });
		try {
			for (const store of stores()) store.setItem(KEY, text);
		} catch {
			notify("The browser's storage is full, so a reload will lose the latest turns.");
		}
	};
}

/** @param {Turn} turn */
function record({ asked, task, startsOver, versions, answer }) {
	const kept = versions.filter(({ run }) => run.first && run.ended);
	const runs = kept.map(({ run }) => ({ lines: ndjson(run.lines), origin: run.origin }));
	const shown = answer ? kept.indexOf(answer) : -1;
	return { asked, task, startsOver, runs, shown: shown < 0 ? kept.length - 1 : shown };
}

/** @param {Thread} chat @param {{ version: unknown, turns: ReturnType<typeof record>[] } | undefined} stored */
function restore(chat, stored) {
	if (stored && stored.version !== VERSION) throw new Error(`it has version ${stored.version}`);
	if (!stored?.turns?.every?.((turn) => isChat(turn?.asked) && turn.runs?.map)) throw new Error("it is damaged");
	const parsed = stored.turns.map(({ runs }) => runs.map(({ lines, origin }) => parseRun(lines, origin)));
	for (const [index, { asked, task, startsOver, shown }] of stored.turns.entries()) {
		const turn = chat.add(new Turn(chat, asked, task));
		const unanswered = new Run({ messages: asked });
		unanswered.add({ ...UNFINISHED, error: "This was not answered." });
		if (startsOver) turn.startOver();
		turn.restore(parsed[index].length ? parsed[index] : [unanswered], shown);
	}
	chat.turns.at(-1)?.node.scrollIntoView();
}
