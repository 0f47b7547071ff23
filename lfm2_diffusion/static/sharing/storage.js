/** The browser's storage, and the turns that are kept there. */
/** @import { Thread } from "../chat/thread.js" */

import { Turn } from "../chat/turn.js";
import { notify } from "../ui/status.js";
import { isChat, parseStored } from "./saved-run.js";

/** The format versions of a stored chat or tab, the latest last. Version 2 packs long runs, and has `keeps` for `startsOver`. */
export const VERSIONS = [1, 2];
export const VERSION = VERSIONS.at(-1);

/** The tab's own store, and the one that outlives it. A frame may be denied both. */
export function stores() {
	try {
		return { session: sessionStorage, local: localStorage };
	} catch {
		return undefined;
	}
}

/** Servers under different path prefixes share the storage. @param {string} what */
export const keyFor = (what) => `lfm2-diffusion ${what} ${location.pathname}`;

/** False if there is no room. @param {Storage} store @param {string} key @param {string} text */
export function write(store, key, text) {
	try {
		store.setItem(key, text);
		return true;
	} catch {
		notify("The browser's storage is full, so the latest turns may be lost. Deleting other chats makes room.");
		return false;
	}
}

/**
 * Adds all of them, or throws an error that names the cause.
 * @param {Thread} thread @param {(ReturnType<Turn["record"]> & { startsOver?: boolean })[]} records
 */
export function restoreTurns(thread, records) {
	if (!records?.every?.((turn) => isChat(turn?.asked) && turn.runs?.map)) throw new Error("it is damaged");
	const parsed = records.map(({ runs }) => runs.map(parseStored));
	for (const [index, { asked, task, keeps, startsOver, shown }] of records.entries()) {
		const turn = thread.add(new Turn(thread, asked, task));
		turn.keep(startsOver ? 0 : (keeps ?? Infinity));
		turn.restore(parsed[index], shown);
	}
	thread.turns.at(-1)?.node.scrollIntoView();
}
