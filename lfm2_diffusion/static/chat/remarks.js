/** What a visitor should know about a run, beside its failure. */
/** @import { Run } from "../stream/run.js" */

import { denoises, model } from "../stream/server.js";
import { button, count, element, note } from "../ui/dom.js";
import { warningOf } from "../ui/settings.js";
import { TRIES } from "./asks.js";

/** What there is to see while it plays. @param {Run} run */
export function explanationOf({ ask, first, hasGaps }) {
	if (!first || ask.mode !== "diffusion" || hasGaps) return "";
	const check = ask.tolerance ? ", and a word that does not follow from the text before it is taken back" : "";
	return `Each box is a mask with the model's guess in it: the surest guesses become words, in any order${check}.`;
}

/** @param {Run} run */
function restored(run) {
	const masked = [...run.latest.tokens.keys()].filter((slot) => run.lost(slot) !== undefined);
	const back = masked.filter((slot) => run.cameBack(slot, run.latest)).length;
	const changed = back < masked.length ? `, in green. ${masked.length - back} changed, in orange` : "";
	return `${back} of ${count(masked.length, "masked token")} came back${changed}.`;
}

/** For an edit that changed nothing. @param {Run} run */
export function sameAgain({ origin }) {
	const sure = `The model is sure of these words: it wrote them again in ${TRIES.length} tries.`;
	return note(origin?.tries === TRIES.length ? sure : "The model wrote the same again.");
}

/** @param {Run} run @param {{ goOn?: () => void } | undefined} edits @param {boolean} isFirst */
export function remarksOn(run, edits, isFirst) {
	const { ask, first, done } = run;
	/** @type {HTMLElement[]} */ const notes = [];
	/** @param {string} text */ const remark = (text) => notes.push(element("p", "remark", text));
	if (!first) return notes;
	if (run.missing) notes.push(note(`This run is not whole: it lacks ${count(run.missing, "frame")}.`));
	if (run.cutOff) {
		const limit = `Cut off at the length limit of ${count(run.latest.tokens.length, "token")}.`;
		notes.push(
			note(
				run.closed ? "Cut off, like the answer that it edits." : limit,
				...(edits?.goOn ? [button("Continue", edits.goOn)] : []),
			),
		);
	} else if (run.hasGaps && done?.finish_reason === "length") notes.push(note("A gap ran out of room."));
	else if (done && !run.text) notes.push(note("The model ended its answer without a word."));
	if (done && first.original) notes.push(note(restored(run)));
	if (run.changedNothing) notes.push(sameAgain(run));
	if (model && first.model !== model.model) {
		remark(`Written by ${first.model}, which this server does not run, so it cannot be edited.`);
	} else if (model) {
		const warning = warningOf(ask.noise ? { temperature: ask.temperature } : ask, model);
		if (warning && !run.hasGaps) notes.push(note(warning.join(": ")));
		if (model.lookahead === "block" && !run.hasGaps && (ask.noise || ask.canvas?.includes(null))) {
			const seen = denoises(model) ? `only the rest of its block of ${ask.block_size}` : "nothing";
			remark(`To the right of a mask, this model sees ${seen}.`);
		}
	}
	if (ask.temperature) remark(`Sampled at temperature ${ask.temperature} with seed ${ask.seed}.`);
	if (edits && done && isFirst) {
		remark("Pick a word to see what else the model considered, or select a few and re-mask them.");
	}
	return notes;
}
