/** @import { Canvas } from "./canvas.js" */

import { splitsTokens } from "../chat/asks.js";
import { announce, button, clamp, count, element, meter, percent } from "../ui/dom.js";
import { alternativesOf, spelled } from "./alternatives.js";

/** @typedef {{ choose(slot: number, id: number): void, remask(selected: Selected): void }} Edits */

/** The card under a token or a selection. Hovering previews it; a click, a tap or the arrow keys pin it. */
export class Inspector {
	node = element("div", { className: "inspector", role: "group", ariaLabel: "Token", hidden: true });
	#cursor = 0;
	/** Where a keyboard selection began. */
	#anchor = 0;
	#pinned = false;
	#dragging = false;

	/** @param {Canvas} canvas @param {() => Edits | undefined} edits Undefined while the run cannot be edited. */
	constructor(canvas, edits) {
		this.canvas = canvas;
		this.edits = edits;
		const { node } = canvas;
		Object.assign(node, { tabIndex: 0, role: "group", ariaLabel: "Answer" });
		node.setAttribute("aria-describedby", "keys");
		node.onpointerover = (event) => {
			if (!this.#pinned && !event.buttons && event.pointerType === "mouse") this.#inspect(slotOf(event), false);
		};
		node.onpointerleave = () => this.#pinned || this.close();
		node.onclick = (event) => canvas.selected() || this.#inspect(slotOf(event), true);
		node.onkeydown = (event) => this.#move(event);
		node.onfocus = () => node.matches(":focus-visible") && !this.#pinned && this.#inspect(this.#cursor, true);
		this.node.onmousedown = (event) => event.preventDefault();
	}

	/** Takes the document's events while the answer is on the page. @param {Event} event */
	handleEvent(event) {
		const target = /** @type {Node} */ (event.target);
		const inside = this.node.contains(target);
		if (event instanceof KeyboardEvent) {
			if (event.key !== "Escape") return;
			if (inside) this.canvas.node.focus();
			this.close();
		} else if (event.type === "focusin") {
			if (!inside && target !== this.canvas.node) this.close();
		} else if (!inside) {
			if (event.type !== "selectionchange") this.#dragging = event.type === "pointerdown";
			if (event.type === "pointerdown") this.close();
			if (!this.#dragging) this.#offerRemask();
		}
	}

	/** @param {AbortSignal} signal */
	listen(signal) {
		const types = ["keydown", "focusin", "pointerdown", "pointerup", "pointercancel", "selectionchange"];
		for (const type of types) document.addEventListener(type, this, { signal });
	}

	close() {
		this.node.hidden = true;
		this.#pinned = false;
		this.canvas.node.querySelector(".cursor")?.classList.remove("cursor");
	}

	/** @param {KeyboardEvent} event */
	#move(event) {
		const { slots } = this.canvas;
		const shown = [...slots.keys()].filter((slot) => this.canvas.frame?.tokens[slot] !== "");
		const [left, right] = [shown.findLast((slot) => slot < this.#cursor), shown.find((slot) => slot > this.#cursor)];
		const to = { ArrowLeft: left ?? 0, ArrowRight: right ?? this.#cursor, Home: 0, End: slots.length }[event.key];
		if (to === undefined || !slots.length || event.altKey || event.metaKey) return;
		event.preventDefault();
		const slot = clamp(to, 0, slots.length - 1);
		if (event.shiftKey) {
			this.#cursor = slot;
			const [from, until] = [Math.min(slot, this.#anchor), Math.max(slot, this.#anchor)].map((at) => slots[at]);
			getSelection()?.setBaseAndExtent(from, 0, until ?? from, until?.childNodes.length ?? 0);
			announce(`Selected: ${getSelection()}`);
		} else {
			getSelection()?.removeAllRanges();
			this.#inspect(slot, true);
			announce([...this.node.querySelectorAll("strong, p")].map((part) => part.textContent).join(". "));
		}
		slots[slot].scrollIntoView({ block: "nearest" });
	}

	/** @param {number} slot @param {boolean} pinned */
	#inspect(slot, pinned) {
		const { frame, slots } = this.canvas;
		this.close();
		if (!frame || !slots[slot]) return;
		if (pinned) this.#cursor = this.#anchor = slot;
		const token = frame.tokens[slot];
		this.#open(slot, pinned, ...(token === null ? maskCard(frame, slot) : this.#tokenCard(token, slot, pinned)));
		slots[slot].classList.add("cursor");
	}

	/** @param {string} token @param {number} slot @param {boolean} pinned */
	#tokenCard(token, slot, pinned) {
		const { run, frame } = this.canvas;
		const index = frame ? run.frames.indexOf(frame) : 0;
		const reveal = run.revealOf(slot, index);
		const edits = this.edits();
		const others = reveal && run.writtenIn(reveal).filter((other) => other !== slot && other < run.length).length;
		const was = run.replaced(slot, index);
		const how = was === undefined ? "Revealed" : `Corrected from “${spelled(was)}”`;
		const when = `${how} at step ${reveal?.step}${others ? `, with ${count(others, "other")}` : ""}`;
		const alternatives = reveal ? alternativesOf(reveal, slot) : [];
		// A frame's own confidence may leave out the tokens that the neighbours took.
		const sure = alternatives.find(({ id }) => id === reveal?.ids?.[slot])?.probability ?? reveal?.confidence?.[slot];
		const parts = heading(spelled(token), sure, reveal ? when : "Given, not written in this run");
		const lost = run.lost(slot);
		if (lost !== undefined) parts.push(element("p", {}, `Before the noise it was “${spelled(lost)}”.`));
		for (const { id, name, probability } of alternatives) {
			const row = button("", () => edits?.choose(slot, id), "meter alternative");
			meter(name, probability, row);
			row.disabled = !edits || id === reveal?.ids?.[slot];
			parts.push(row);
		}
		if (edits && alternatives.length) {
			parts.push(element("p", {}, pinned ? "Choose one to rewrite around it." : "Click to choose another."));
		}
		return edits && pinned ? [...parts, this.#remaskButton({ slots: [slot], before: "", after: "" })] : parts;
	}

	#offerRemask() {
		const selected = this.canvas.selected();
		if (selected && this.edits())
			this.#open(selected.slots[selected.slots.length - 1], true, this.#remaskButton(selected));
	}

	/** @param {Selected} selected */
	#remaskButton(selected) {
		const what = splitsTokens(selected) ? "the selection" : count(selected.slots.length, "token");
		return button(`Re-mask ${what}`, () => this.edits()?.remask(selected));
	}

	/** @param {number} slot @param {boolean} pinned @param {Node[]} parts */
	#open(slot, pinned, ...parts) {
		const { node, canvas } = this;
		this.close();
		this.#pinned = pinned;
		node.replaceChildren(...parts);
		node.classList.toggle("pinned", pinned);
		node.hidden = false;
		const [word, sheet] = [canvas.slots[slot], canvas.node].map((part) => part.getBoundingClientRect());
		const above = word.bottom + node.offsetHeight > innerHeight && word.top > node.offsetHeight;
		node.style.left = `${clamp(word.left - sheet.left - 12, 0, sheet.width - node.offsetWidth)}px`;
		node.style.top = `${(above ? word.top - node.offsetHeight - 6 : word.bottom + 6) - sheet.top}px`;
		if (pinned) node.scrollIntoView({ block: "nearest" });
	}
}

/** @param {string} name @param {number | null | undefined} confidence @param {string} caption @returns {HTMLElement[]} */
function heading(name, confidence, caption) {
	const title = element("div", "title", element("strong", {}, name));
	if (typeof confidence === "number") title.append(element("p", {}, `${percent(confidence)} sure`));
	return [title, element("p", {}, caption)];
}

/** @param {Frame} frame @param {number} slot */
function maskCard({ step, guesses, confidence }, slot) {
	const guess = guesses?.[slot];
	if (typeof guess !== "string") return heading("(mask)", null, `No guess at step ${step}`);
	return heading(spelled(guess), confidence?.[slot], `Still masked: the guess at step ${step}`);
}

/** @param {Event} event */
const slotOf = (event) => Number(/** @type {HTMLElement} */ (event.target).dataset.slot ?? -1);
