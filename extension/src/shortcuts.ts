import { CommandRegistry } from '@lumino/commands';
import { INotebookTracker, NotebookActions, NotebookPanel } from '@jupyterlab/notebook';

import { COMMANDS, report } from './commands';

/** Runs a line in a new cell, so that its output is saved with the notebook. */
export function addShortcuts(commands: CommandRegistry, notebooks: INotebookTracker): void {
  commands.addCommand(COMMANDS.runLine, {
    execute: async ({ line, path }) => {
      const panel: unknown = path
        ? await commands.execute('docmanager:open', { path })
        : notebooks.currentWidget;
      if (!(panel instanceof NotebookPanel) || typeof line !== 'string') {
        report('Open a notebook first.');
        return;
      }
      await Promise.all([panel.context.ready, panel.sessionContext.ready]);
      NotebookActions.insertBelow(panel.content);
      panel.content.activeCell?.model.sharedModel.setSource(line);
      await NotebookActions.run(panel.content, panel.sessionContext);
    }
  });
}
