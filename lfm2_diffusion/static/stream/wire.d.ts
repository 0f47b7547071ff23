// What the server sends and accepts.

type Message = { role: string; content: string };
type Alternative = { id: number; token: string; probability: number };
type Gap = { min_tokens?: number; max_tokens?: number; regex?: string; replaces?: (number | null)[] };
type CanvasItem = string | number | Gap | null;
type Failure = { error: string; code: string; field?: string };

interface Settings {
	mode: string;
	max_tokens: number;
	steps: number;
	block_size: number;
	temperature: number;
	top_p: number;
	loop_penalty: number;
	threshold: number;
	tolerance: number;
	order: string;
	cache: string;
	seed?: number;
}

interface Task {
	canvas?: CanvasItem[];
	noise?: number;
	template?: string;
	response_format?: object;
	structured_outputs?: object;
	show_schema?: boolean;
}

interface Ask extends Partial<Settings>, Task {
	messages: Message[];
	prediction?: string;
	closed?: boolean;
	cache_salt?: string;
}

interface Frame {
	step: number;
	tokens: (string | null)[];
	revealed: number[];
	reasoning_tokens?: number;
	corrected?: number[];
	block?: [number, number];
	ms?: number;
	ids?: (number | null)[];
	confidence?: (number | null)[];
	guesses?: (string | null)[];
	alternatives?: Record<string, Alternative[]>;
}

type BySlot = "tokens" | "ids" | "confidence" | "guesses";

interface Delta extends Omit<Frame, BySlot> {
	changed: Partial<Record<BySlot, Record<number, string | number | null>>>;
}

interface FirstFrame extends Frame, Task {
	format: number;
	model: string;
	messages: Message[];
	settings: Settings;
	seed: number;
	prediction?: string;
	original?: (string | null)[];
	queue?: number;
}

interface Done {
	done: true;
	text: string;
	finish_reason: string;
	usage: { prompt_tokens: number; completion_tokens: number; passes: number };
	timing: { total_ms: number; tokens_per_second: number };
}

type Line = FirstFrame | Frame | Done | Failure;
type Ranged =
	"max_tokens" | "steps" | "block_size" | "temperature" | "top_p" | "loop_penalty" | "threshold" | "tolerance";

interface Model {
	model: string;
	backend: string;
	threads: number;
	modes: string[];
	lookahead: "canvas" | "block";
	chats: boolean;
	shapes: boolean;
	mask_id: number;
	max_model_len: number;
	approximate_cache: boolean;
	defaults: Settings & { steps_per_token: number };
	limits: Record<Ranged, [number, number]>;
	examples: string[];
	fill_examples: { prompt: string; text: string }[];
	notice: string | null;
	warning: string | null;
	auth: boolean;
}

type Loading = { stage: string; progress?: number | null; error?: string; notice?: string | null };

type Field = { name: string; type?: string; description?: string; enum?: string[] };
type Extraction = { texts: [string]; fields: string | (string | Field)[] | { properties: object } };
type Classification = {
	texts: [string];
	question: string;
	labels: string | string[];
	examples?: string | { text: string; label: string }[];
};

/** With what the server understood of the request. */
type Findings<Found> = { model: string; results: Found[]; fields?: Field[]; examples?: number };
type Classified = { label: string; scores: Record<string, number> };
type Extracted = {
	values: Record<string, unknown>;
	spans: Record<string, [number, number][]>;
	confidence: Record<string, number>;
	ambiguous?: Record<string, string>;
};

// The page's own.

/** What an edit's request does not say about the answer that it edits. */
type Edited = {
	/** A link or a saved run has `kept` in its place. */
	text?: string;
	/** How many UTF-16 units at its start and its end the edit left as they were. */
	kept?: [number, number];
	cutOff: boolean;
	task?: Task;
	/** Of a re-mask, with this one. */
	tries?: number;
};

/** Makes a request when the model is ready. */
type Build = (model: Model, messages: Message[]) => Ask;

/** Slots in order, and the text of the first and the last that lies outside the selection. */
type Selected = { slots: number[]; before: string; after: string };

/** What a view's boxes hold, by their names. */
type Draft = Record<string, string>;
