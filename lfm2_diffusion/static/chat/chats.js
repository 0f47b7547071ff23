/**
 * Stored chats. A reload opens what the tab's own store has, even if that is an empty chat.
 * So that closing a tab loses nothing, each chat also has an entry in the store that all tabs share. An entry is never
 * changed: a tab removes the one that it came from and adds another, and any tab that still shows the old puts it back.
 */
/** @import { Thread } from "./thread.js" */
import { parseObject } from "../sharing/checks.js";
import { keyFor, restoreTurns, stores, VERSION, VERSIONS, write } from "../sharing/storage.js";
import { button, byId, count, element, iconButton } from "../ui/dom.js";
import { notify } from "../ui/status.js";

/** @param {object[]} turns */
const stored = (turns) => JSON.stringify({ version: VERSION, turns });

/** Restores the tab's chat, or else the latest, and stores it from now on. @param {Thread} chat */
export function keepChat(chat) {
	const { session, local } = stores() ?? {};
	if (!session || !local) return;
	const KEY = keyFor("chat");
	/** The latest first. */
	const entries = () =>
		Object.keys(local)
			.filter((key) => `${key} `.startsWith(`${KEY} `))
			.sort()
			.reverse();
	const newEntry = () => `${KEY} ${new Date().toISOString()} ${Math.random().toString(36).slice(2)}`;
	let text = stored([]);
	/** @type {string | undefined} */ let entry;

	const secure = () => {
		if (entry && !local.getItem(entry)) write(local, entry, text);
	};

	const save = () => {
		const next = stored(chat.records());
		if (next === text) return;
		text = next;
		write(session, KEY, text);
		const before = entry && local.getItem(entry);
		if (entry) local.removeItem(entry);
		const key = chat.turns.length ? newEntry() : undefined;
		if (!key || write(local, key, text)) entry = key;
		else if (entry && before) write(local, entry, before);
		listOthers();
	};

	/** What cannot be read is left until the visitor deletes it. @param {string} source */
	const open = (source) => {
		chat.onchange = () => {};
		try {
			const { version = VERSION, turns } = parseObject(source) ?? {};
			if (!VERSIONS.includes(version)) throw new Error(`it has version ${version}`);
			restoreTurns(chat, turns);
			text = source;
			entry = entries().find((key) => local.getItem(key) === text) ?? (turns.length ? newEntry() : undefined);
			secure();
		} catch (error) {
			notify(`A stored chat cannot be opened: ${/** @type {Error} */ (error).message}.`);
		}
		write(session, KEY, text);
		chat.onchange = save;
		listOthers();
	};

	/** Only an empty chat shows the list. */
	const listOthers = () => {
		const others = chat.turns.length ? [] : entries();
		const rows = others.map((key) => {
			const source = local.getItem(key) ?? "";
			const title = parseObject(source)?.turns?.[0]?.asked?.at?.(-1)?.content ?? "(unreadable)";
			const remove = () => {
				local.removeItem(key);
				listOthers();
			};
			const opener = button(String(title).slice(0, 200), () => open(source), "quiet");
			return element("div", {}, opener, iconButton("close", "Delete chat", remove));
		});
		byId("other-chats").hidden = !rows.length;
		byId("other-chats").replaceChildren(
			element("summary", {}, `${count(rows.length, "chat")} from other tabs`),
			...rows,
		);
	};

	addEventListener("storage", () => {
		secure();
		listOthers();
	});
	// A tab that the browser had put to sleep may have missed that event.
	addEventListener("pagehide", secure);
	open(session.getItem(KEY) ?? local.getItem(entries()[0] ?? KEY) ?? text);
}
