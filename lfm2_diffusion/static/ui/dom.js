/** Builds the page's elements. Strings only ever become text nodes. */

const ICONS = {
	play: "M8 5.5v13l10.5-6.5z",
	pause: "M9 6v12M15 6v12",
	again: "M19.5 12a7.5 7.5 0 1 1-2.5-5.6L19.5 9M19.5 4.5V9H15",
	copy: "M9 9h11v11H9zM15 5.5V4H4v11h1.5",
	link: "M9.5 14.5l5-5M11 7l1.5-1.5a4.2 4.2 0 0 1 6 6L17 13M13 17l-1.5 1.5a4.2 4.2 0 0 1-6-6L7 11",
	download: "M12 4v11M7.5 11l4.5 4.5 4.5-4.5M5 20h14",
	film: "M4 5h16v14H4zM10 9v6l5-3z",
	noise: "M5 8h3M12 8h7M5 12h8M17 12h2M5 16h2M11 16h4",
	previous: "M14 7l-5 5 5 5",
	next: "M10 7l5 5-5 5",
	close: "M7 7l10 10M17 7L7 17",
};

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Partial<HTMLElementTagNameMap[Tag]>} properties A string is the class name.
 * @param {(Node | string)[]} children
 */
export function element(tag, properties = {}, ...children) {
	const node = document.createElement(tag);
	Object.assign(node, typeof properties === "string" ? { className: properties } : properties);
	node.append(...children);
	return node;
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {Node[]} children */
export function svg(tag, attributes, ...children) {
	const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
	for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
	node.append(...children);
	return node;
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} label @param {() => void} onclick */
export const button = (label, onclick, className = "button") => element("button", { className, onclick }, label);

/** @param {keyof typeof ICONS} name @param {string} label @param {() => void} onclick */
export function iconButton(name, label, onclick, disabled = false) {
	const icon = svg("svg", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));
	return element("button", { className: "icon", title: label, ariaLabel: label, onclick, disabled }, icon);
}

let groups = 0;

/**
 * A row of radio buttons.
 * @param {string} label @param {Record<string, string>} options Labels by value.
 * @param {(value: string) => void} onpick
 */
export function choice(label, options, onpick) {
	const name = `choice-${groups++}`;
	const node = element("div", { className: "choice", role: "radiogroup", ariaLabel: label });
	const inputs = Object.entries(options).map(([value, text], index) => {
		const input = element("input", { type: "radio", name, value, checked: !index, onchange: () => onpick(value) });
		node.append(element("label", {}, input, element("span", {}, text)));
		return input;
	});
	/** @param {unknown} value */
	const set = (value) => {
		for (const input of inputs) input.checked = input.value === value;
	};
	return { node, set };
}

/** @param {string} text @param {Node[]} actions */
export const note = (text, ...actions) => element("div", "note", element("p", {}, text), ...actions);

/** A row with a bar. @param {string} label @param {number} share @param {HTMLElement} node */
export function meter(label, share, node = element("li", "meter")) {
	node.append(element("span", {}, label), " ", element("small", {}, percent(share)));
	node.style.setProperty("--share", String(share));
	return node;
}

/** A long prompt scrolls, so that its answer is in sight. @param {string} text */
export const promptHeading = (text) =>
	element("h2", { className: "prompt", tabIndex: text.length > 99 ? 0 : -1 }, text);

/** Whether any part of the node is in sight. @param {Element} node */
export function isInSight(node) {
	const { top, bottom } = node.getBoundingClientRect();
	return bottom > 0 && top < innerHeight;
}

/** Scrolls no further than needed. @param {Element | null} node */
export function reveal(node) {
	const behavior = matchMedia("(prefers-reduced-motion)").matches ? "instant" : "smooth";
	node?.scrollIntoView({ block: "nearest", behavior });
}

/** Once a double click's first half has taken its button away, the second would hit whatever has come in its place. */
export function guardDoubleClicks() {
	/** @param {Event} event */
	const nameOf = ({ target }) => {
		const pressed = target instanceof Element ? target.closest("button") : null;
		return pressed?.ariaLabel ?? pressed?.textContent;
	};
	/** @type {string | undefined} */ let first;
	/** @param {MouseEvent} event */
	const guard = (event) => {
		if (event.detail < 2) first = nameOf(event);
		else if (first !== undefined && first !== nameOf(event)) {
			event.preventDefault();
			event.stopPropagation();
		}
	};
	addEventListener("mousedown", guard, true);
	addEventListener("click", guard, true);
}

/** Says something to a screen reader, once. @param {string} text */
export const announce = (text) => byId("announcer").replaceChildren(element("p", {}, text));

/** @param {number} amount @param {string} noun */
export const count = (amount, noun, plural = `${noun}s`) => `${amount} ${amount === 1 ? noun : plural}`;

/** @param {number} share */
export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);

/** @param {number} value @param {number} low @param {number} high */
export const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
