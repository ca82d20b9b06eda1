// Bold, italic and strikethrough.
//
// The rules are stricter than CommonMark's where a delimiter may be an operator, a wildcard or part of an identifier.
// They are less strict next to CJK text, which has no spaces between words.

const MAX_OPENER_COUNT = 8; // limits both the nesting depth and the search for an opener
const CONTEXT_LENGTH = 8;
const DELIMITER = /^(?:\*{1,3}|_{1,3}|~~)$/;
const ALPHANUMERIC = /[\p{L}\p{N}]/u;
// A digit, or a letter of a script in which variables are named.
const OPERAND = /[\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}\p{N}]/u;
const WORD_OR_TITLE = /^(?:\p{Lu}\p{Ll}|\p{L}[\p{L}\p{M}]*$)/u;
const C_POINTER_TYPE = /[,;(] ?(?:const )?(?:char|int|void|float|double)$/;
const PYTHON_PARAMETER = /^(?:kw)?args(?![\w*])/;

/** Return whether `run` is bold or strikethrough, which may be adjacent to a word. */
function isDoubleDelimiter(run) {
  return run.length > 1 && run[0] !== "_";
}

/** Return whether `run` can open a span. `before` is the preceding character, and `after` is the following text. */
function canOpenSpan(run, before, after) {
  if (/^[\s\p{Pe},;，。、：；]/u.test(after) || PYTHON_PARAMETER.test(after)) return false;
  if (/["']/.test(before) && after[0] === before) return false; // a quoted delimiter: "*"
  if (isDoubleDelimiter(run)) {
    const isOperator = (OPERAND.test(before) || /[)\]]/.test(before)) && /^[!-~\p{sc=Greek}]/u.test(after);
    return !isOperator && before !== "^";
  }
  return /[\s\p{Ps}\p{Pi}"'*_~—–，。、：；！？]/u.test(before) && !/^[./=?+:-]/.test(after);
}

/** Return whether `run` can close a span. The parameters are those of `canOpen`. */
function canCloseSpan(run, before, after) {
  if (/[\s\p{Ps}^]/u.test(before)) return false;
  if (/\p{Pi}/u.test(before) && ALPHANUMERIC.test(after[0])) return false;
  if (isDoubleDelimiter(run)) return true;
  return !/[/=_]/.test(before) && !/^(?:[\p{L}\p{N}(\[{$=>\\]|\.\w)/u.test(after);
}

function hasBalancedParentheses(text) {
  let depth = 0;
  for (const character of text) {
    if (character === "(") depth++;
    if (character === ")") depth--;
    if (depth < 0) return false;
  }
  return depth === 0;
}

/** Return whether `content`, the source between `opener` and the closing `run`, is meant to be emphasized. */
function isEmphasisContent(content, opener, run, after) {
  if (!/[\p{L}\p{N}\p{S}]/u.test(content)) return false; // a mask or a wildcard: "**.**"
  if (C_POINTER_TYPE.test(content)) return false; // "f(char *a, char**)"
  if (run[0] === "_") return /\s/.test(content) && !content.includes("_"); // "__init__" and "_fields_" are identifiers
  if (run.length === 1) return hasBalancedParentheses(content); // "int (*f)(char*)"
  if (/^\/.*\/$/.test(content)) return false; // a glob: "**/build/**"
  const lastCharacter = content.at(-1);
  // In "**a **b，**c", the last run opens a span.
  if (opener.followsOpener && /\p{P}/u.test(lastCharacter) && ALPHANUMERIC.test(after[0])) return false;
  if (/^\d+ ?[-+*/=,，]/.test(content) && /^\d/.test(after)) return false; // exponents: "长**2 + 宽**2"
  const isBeforeOperand = OPERAND.test(after[0]) || /^(?:\(|-\d)/.test(after);
  const mayBeOperator = isBeforeOperand && (OPERAND.test(lastCharacter) || /[)\],/_-]/.test(lastCharacter));
  return !mayBeOperator || WORD_OR_TITLE.test(content);
}

/** Collects the inline nodes of one text from left to right, and wraps those between a pair of delimiters. */
export class EmphasisBuilder {
  /** @type {import("./markdown.js").MarkdownNode[]} */
  nodes = [];
  #text;
  #openers = []; // each is displayed as text, at its `nodeIndex`, until a closer matches it

  constructor(text) {
    this.#text = text;
  }

  appendNode(node) {
    if (node !== "") this.nodes.push(node);
  }

  /** Append a `br` node. Only bold and strikethrough continue on the next line. */
  appendLineBreak() {
    this.nodes.push({ tag: "br", children: [] });
    this.#openers = this.#openers.filter((opener) => isDoubleDelimiter(opener.run));
  }

  /** Append `run`, the sequence of asterisks, underscores or tildes at `index` of the text. */
  appendDelimiter(run, index) {
    if (!DELIMITER.test(run)) {
      this.nodes.push(run);
      return;
    }
    const contentIndex = index + run.length;
    const before = this.#text[index - 1] ?? " ";
    const after = this.#text.slice(contentIndex, contentIndex + CONTEXT_LENGTH) || " ";
    const openerCount = this.#openers.length;
    let remainingRun = run;
    while (remainingRun && canCloseSpan(remainingRun, before, after)) {
      const closedLength = this.#closeSpan(remainingRun, index, after);
      if (closedLength === 0) break;
      remainingRun = remainingRun.slice(closedLength);
    }
    // A rejected closer does not open a span, because the text between two spans would be emphasized.
    if (remainingRun === run && this.#openers.length === openerCount && canOpenSpan(run, before, after)) {
      const followsOpener = this.#openers.some((opener) => opener.run === run);
      this.#openers.push({ run, contentIndex, followsOpener, nodeIndex: this.nodes.length });
      if (this.#openers.length > MAX_OPENER_COUNT) this.#openers.shift();
    }
    this.appendNode(remainingRun);
  }

  /** Close the innermost span that matches `run`, and return the number of characters of `run` that this consumes. */
  #closeSpan(run, index, after) {
    const openerIndex = this.#openers.findLastIndex(
      (opener) => opener.run === run || (opener.run[0] === run[0] && (opener.run.length === 3 || run.length === 3)),
    );
    if (openerIndex === -1) return 0;
    const opener = this.#openers[openerIndex];
    const length = Math.min(opener.run.length, run.length, 2);
    if (!isEmphasisContent(this.#text.slice(opener.contentIndex, index), opener, run.slice(0, length), after)) {
      this.#openers.splice(openerIndex, 1); // the same content is not scanned again
      return 0;
    }
    const tag = run[0] === "~" ? "del" : length === 2 ? "strong" : "em";
    const children = this.nodes.splice(opener.nodeIndex + 1);
    opener.run = opener.run.slice(length);
    this.nodes[opener.nodeIndex] = opener.run;
    this.nodes.push({ tag, children });
    this.#openers.length = opener.run ? openerIndex + 1 : openerIndex;
    return length;
  }
}
