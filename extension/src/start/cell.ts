import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';

const LOAD = '%load_ext hvdnb';
const LOAD_LINE = /^[ \t]*%(re)?load_ext[ \t]+hvdnb\b/m;
// With any lines that a backslash continues it on.
const START_LINE = /^([ \t]*)(%hvd[ \t]+start\b(?:.*\\\n)*.*)/m;
// Under any other cell magic, such as %%writefile, the kernel does not run the lines.
const FOREIGN_CELL = /^\s*%%(?!(time|capture|prun)\b)/;

function codeOf(panel: NotebookPanel): string[] {
  return panel.content.widgets.map(({ model }) =>
    model.type === 'code' ? model.sharedModel.getSource() : ''
  );
}

/** The active cell's start line, or else the notebook's first. */
export function findStartLine(panel: NotebookPanel): { index: number; line: string } | null {
  const lines = codeOf(panel).map(source =>
    FOREIGN_CELL.test(source) ? undefined : START_LINE.exec(source)?.[2]
  );
  const active = panel.content.activeCellIndex;
  const index = lines[active] ? active : lines.findIndex(Boolean);
  const line = lines[index];
  return line ? { index, line } : null;
}

export async function writeStartLine(
  panel: NotebookPanel,
  line: string,
  shouldRun: boolean
): Promise<void> {
  const notebook = panel.content;
  const index = findStartLine(panel)?.index ?? makeRoom(panel);
  const cell = notebook.widgets[index];
  if (!cell) {
    throw new Error('The notebook was closed. Open it, and try again.');
  }
  const before = cell.model.sharedModel.getSource();
  const isLoaded = codeOf(panel)
    .slice(0, index + 1)
    .some(source => LOAD_LINE.test(source));
  // The load goes beside the start line, since a cell magic has to stay first.
  const indented = (indent: string) =>
    (isLoaded ? [line] : [LOAD, line]).map(each => indent + each).join('\n');
  cell.model.sharedModel.setSource(
    START_LINE.test(before)
      ? before.replace(START_LINE, (_, indent) => indented(indent))
      : indented('')
  );
  notebook.deselectAll();
  notebook.activeCellIndex = index;
  void notebook.scrollToItem(index).catch(() => undefined);
  if (shouldRun) {
    await panel.sessionContext.ready;
    if (!LOAD_LINE.test(cell.model.sharedModel.getSource())) {
      loadMagics(panel);
    }
    // A failure shows under the cell.
    NotebookActions.runCells(notebook, [cell], panel.sessionContext).catch(() => undefined);
  }
}

/** The earlier cell that loads them need not have run. */
function loadMagics({ sessionContext }: NotebookPanel): void {
  // An expression passes by input transformers, such as that of `%hvd auto`.
  const load = "get_ipython().extension_manager.load_extension('hvdnb')";
  sessionContext.session?.kernel?.requestExecute({
    code: '',
    silent: true,
    user_expressions: { load }
  });
}

/** Returns the index of an empty cell, above every cell that needs the workers. */
function makeRoom(panel: NotebookPanel): number {
  const { activeCell, activeCellIndex, model } = panel.content;
  const code = codeOf(panel);
  const firstUse = code.findIndex(source => /^\s*%%?hvd\b/m.test(source));
  const isUsedEarlier = firstUse >= 0 && firstUse <= activeCellIndex;
  if (!isUsedEarlier && activeCell?.model.type === 'code' && !code[activeCellIndex]?.trim()) {
    return activeCellIndex;
  }
  const index = isUsedEarlier ? firstUse : activeCellIndex + 1;
  model?.sharedModel.insertCell(index, { cell_type: 'code', metadata: { trusted: true } });
  return index;
}
