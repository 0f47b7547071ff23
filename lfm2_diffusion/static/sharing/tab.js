/** What a tab keeps across a reload beside its chat. None of it outlives the tab. */

import { Race } from "../chat/race.js";
import { draft, setDraft } from "../ui/composer.js";
import { byId } from "../ui/dom.js";
import { chosen, restoreSettings } from "../ui/settings.js";
import { notify } from "../ui/status.js";
import { ACTIVITIES, TOOLS } from "../views/activities.js";
import { readResult } from "../views/result.js";
import { showView, threads, view } from "../views/views.js";
import { parseObject } from "./checks.js";
import { keyFor, restoreTurns, stores, VERSION, VERSIONS, write } from "./storage.js";

const realTime = () => /** @type {HTMLInputElement} */ (byId("real-time"));

function record() {
	const drafts = Object.fromEntries(Object.keys(ACTIVITIES).map((name) => [name, draft(name)]));
	const answers = { turns: threads.fill.records(), results: TOOLS.flatMap(({ view }) => threads[view].records()) };
	const others = { restored: threads.restore.records(), races: threads.race.records() };
	return { version: VERSION, view, drafts, settings: chosen, realTime: realTime().checked, ...answers, ...others };
}

/** @param {ReturnType<typeof record> | undefined} tab */
function restore(tab) {
	if (!tab || !VERSIONS.includes(tab.version ?? 0))
		throw new Error(tab ? `it has version ${tab.version}` : "it is damaged");
	for (const name of Object.keys(ACTIVITIES)) setDraft(tab.drafts[name] ?? {}, name);
	restoreSettings(tab.settings);
	realTime().checked = tab.realTime;
	restoreTurns(threads.fill, tab.turns);
	restoreTurns(threads.restore, tab.restored ?? []);
	for (const { prompt, lanes } of tab.races ?? []) threads.race.add(new Race(prompt)).restore(lanes);
	for (const result of tab.results.map((saved) => readResult(saved, TOOLS))) threads[result.tool.view].add(result);
	showView(tab.view in ACTIVITIES ? tab.view : view);
	threads[view].node.lastElementChild?.scrollIntoView();
}

export function keepTab() {
	const { session } = stores() ?? {};
	if (!session) return;
	const key = keyFor("tab");
	try {
		const stored = session.getItem(key);
		if (stored) restore(parseObject(stored));
	} catch (error) {
		notify(`What this tab held before cannot be opened: ${/** @type {Error} */ (error).message}.`);
	}
	const save = () => {
		const tab = record();
		// What was typed matters more than the answers.
		for (const kept of [tab, { ...tab, turns: [], results: [], restored: [], races: [] }])
			if (write(session, key, JSON.stringify(kept))) return;
	};
	addEventListener("pagehide", save);
	// A phone may discard a hidden tab without that event.
	document.addEventListener("visibilitychange", () => document.hidden && save());
}
