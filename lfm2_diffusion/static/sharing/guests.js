/** Answers that arrive by link or file. Each opens in the view that made it. */
/** @import { Link } from "./link.js" */

import { Turn } from "../chat/turn.js";
import { taskOf } from "../stream/run.js";
import { model, server } from "../stream/server.js";
import { refreshComposer, setDraft } from "../ui/composer.js";
import { byId } from "../ui/dom.js";
import { notify } from "../ui/status.js";
import { TOOLS } from "../views/activities.js";
import { Result, readResult } from "../views/result.js";
import { showView, threads } from "../views/views.js";
import { parseObject } from "./checks.js";
import { askOf, checkModel, DAMAGED, readLink } from "./link.js";
import { isCanvas, isChat, parseRun } from "./saved-run.js";

const MAX_MEGABYTES = 128;

/** Boxes that were typed for another request would change this one. @param {Draft} values */
function offerWhole(values) {
	setDraft(values);
	refreshComposer(true);
}

/** @param {Ask} ask @param {Edited} [origin] */
function addTurn(ask, origin) {
	const task = taskOf(ask, origin);
	const view = task.noise ? "restore" : task.template || task.canvas ? "fill" : "chat";
	const turn = new Turn(threads[view], ask.messages, task);
	showView(view);
	if (task.template) offerWhole({ gaps: task.template, prompt: turn.prompt });
	if (task.noise) offerWhole({ text: task.canvas?.filter((item) => typeof item === "string").join("") ?? "" });
	return threads[view].add(turn);
}

/** @param {Result<any, any>} result */
function addResult(result) {
	showView(result.tool.view);
	offerWhole(result.tool.draftOf(result.request));
	return threads[result.tool.view].add(result);
}

/** @param {File | undefined} file */
async function openFile(file) {
	if (!file) return;
	try {
		if (file.size > MAX_MEGABYTES * 2 ** 20) throw new Error(`it is larger than ${MAX_MEGABYTES} MB`);
		const content = await file.text();
		if (/^\s*\{\s*"(version|view)"/.test(content) || parseObject(content)?.view)
			addResult(readResult(parseObject(content), TOOLS));
		else {
			const run = parseRun(content);
			addTurn(run.ask, run.origin).play(run);
		}
	} catch (error) {
		notify(`${file.name} cannot be opened: ${/** @type {Error} */ (error).message}.`);
	}
}

/** @param {Link} link @returns {() => void} What runs it. Throws if its request is not one of its view's. */
function starterOf(link) {
	const { view, request, edit } = link;
	const tool = TOOLS.find((tool) => tool.view === view);
	if (tool?.isRequest(request)) return () => addResult(new Result(tool, request)).start();
	if (view || !isChat(request.messages) || !isCanvas(request.canvas)) throw new Error(DAMAGED);
	/** The server may have been restarted with another model by the time of a retry. @type {Build} */
	const build = (served) => {
		checkModel(link, served);
		return askOf(link, served);
	};
	return () => addTurn(request, edit).send(build, edit, link.until);
}

async function openLink() {
	try {
		const link = readLink(location.hash);
		if (!link) return;
		const start = starterOf(link);
		if (!model) await new Promise((resolve) => server.addEventListener("model", resolve));
		checkModel(link, /** @type {Model} */ (model));
		history.replaceState(null, "", location.pathname + location.search);
		start();
	} catch (error) {
		notify(`This link cannot be opened: ${/** @type {Error} */ (error).message}.`);
	}
}

export function acceptGuests() {
	const picker = /** @type {HTMLInputElement} */ (byId("file"));
	byId("open").onclick = () => picker.click();
	picker.onchange = () => {
		openFile(picker.files?.[0]);
		picker.value = "";
	};
	for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
		addEventListener(type, (event) => {
			if (!event.dataTransfer?.types.includes("Files")) return;
			event.preventDefault();
			document.body.classList.toggle("dropping", type === "dragover");
			if (type === "drop") openFile(event.dataTransfer.files[0]);
		});
	}
	addEventListener("hashchange", openLink);
	openLink();
}
