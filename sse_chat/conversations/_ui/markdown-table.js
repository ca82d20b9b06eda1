// GFM tables. A row has exactly the cells that its source has: extra cells are kept, and short rows are not padded.

import { MATH_SPAN, findCodeSpans, parseInline } from "./markdown-inline.js";

const DELIMITER_CELL = /^:?-+:?$/;
const ROW_TOKEN = new RegExp(String.raw`\\?\||\x60+|${MATH_SPAN}`, "g");
// In LaTeX, in a regular expression and in a grep or sed command, "\|" is content and not an escaped pipe.
const LITERAL_BACKSLASH_CONTEXT = /\\[^|]|\$\\\||\b(?:grep|sed) +['"-]/;

/** Return the source of each cell of `line`. If `skipsSpans` is true, a pipe in code or math is not a separator. */
function splitRow(line, skipsSpans) {
  const row = line.trim();
  const codeSpanEnds = findCodeSpans(row);
  const pattern = skipsSpans ? ROW_TOKEN : /\\?\|/g;
  const cells = [];
  let cellStart = row.startsWith("|") ? 1 : 0;
  pattern.lastIndex = cellStart;
  for (let match = pattern.exec(row); match; match = pattern.exec(row)) {
    if (match[0] === "|") {
      cells.push(row.slice(cellStart, match.index).trim());
      cellStart = pattern.lastIndex;
    } else if (codeSpanEnds.has(match.index)) {
      pattern.lastIndex = codeSpanEnds.get(match.index);
    }
  }
  if (cellStart < row.length) cells.push(row.slice(cellStart).trim());
  return cells;
}

/** Return the cells of `line`. Backticks or dollar signs in different cells do not pair if that leaves too few. */
function parseCells(line, columnCount) {
  const cells = splitRow(line, true);
  if (cells.length >= columnCount) return cells;
  const plainCells = splitRow(line, false);
  return plainCells.length === columnCount && line.trimEnd().endsWith("|") ? plainCells : cells;
}

/** Return whether the line at `index` is a header row that a delimiter row follows. */
export function isTableStart(lines, index) {
  const delimiterRow = lines[index + 1];
  if (!delimiterRow?.includes("|") || !lines[index].includes("|") || /[^\s|:-]/.test(delimiterRow)) return false;
  const delimiters = splitRow(delimiterRow, false);
  if (delimiters.length === 0 || !delimiters.every((cell) => DELIMITER_CELL.test(cell))) return false;
  return lines[index].trimStart().startsWith("|") || splitRow(lines[index], true).length === delimiters.length;
}

function getAlignmentAttributes(delimiter) {
  if (!delimiter?.endsWith(":")) return {};
  return { class: delimiter.startsWith(":") ? "align-center" : "align-right" };
}

function buildRow(line, tag, delimiters) {
  const children = parseCells(line, delimiters.length).map((cell, columnIndex) => ({
    tag,
    attributes: getAlignmentAttributes(delimiters[columnIndex]),
    children: parseInline(LITERAL_BACKSLASH_CONTEXT.test(cell) ? cell : cell.replaceAll("\\|", "|")),
  }));
  return { tag: "tr", children };
}

/** Parse a table. It ends at a line that has no pipe, or for whose index `isBlockStart` returns true. */
export function parseTable(lines, startIndex, isBlockStart) {
  if (!isTableStart(lines, startIndex)) return null;
  const delimiters = splitRow(lines[startIndex + 1], false);
  const sections = [{ tag: "thead", children: [buildRow(lines[startIndex], "th", delimiters)] }];
  const rows = [];
  let endIndex = startIndex + 2;
  while (lines[endIndex]?.includes("|") && !isBlockStart(endIndex)) {
    rows.push(buildRow(lines[endIndex++], "td", delimiters));
  }
  if (rows.length > 0) sections.push({ tag: "tbody", children: rows });
  const table = { tag: "table", children: sections };
  return { node: { tag: "div", attributes: { class: "table-container" }, children: [table] }, endIndex };
}
