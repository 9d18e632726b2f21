import { JupyterFrontEnd } from '@jupyterlab/application';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';

import { ClusterView } from './model';

/** Which notebook a cluster belongs to. */
export class Owners {
  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly notebooks: INotebookTracker
  ) {}

  /** The kernel knows only the notebook's first name, whereas its session follows a rename. */
  pathOf({ owner }: ClusterView): string | null {
    // The list of sessions can be ten seconds old.
    const open = this.notebooks.find(({ sessionContext }) => {
      const kernel = sessionContext.session?.kernel;
      return Boolean(kernel && kernel.id === owner?.kernel);
    });
    const sessions = [...this.app.serviceManager.sessions.running()];
    const session = sessions.find(
      ({ kernel, type }) => type === 'notebook' && kernel && kernel.id === owner?.kernel
    );
    return open?.context.path ?? session?.path ?? owner?.path ?? null;
  }

  /** The notebook's latest cluster that runs or can be restarted. It may have left older ones. */
  clusterOf(notebook: NotebookPanel, clusters: ClusterView[] | null): ClusterView | undefined {
    return (clusters ?? [])
      .filter(({ phase, actions }) => phase !== 'ended' || actions.length > 0)
      .filter(cluster => this.pathOf(cluster) === notebook.context.path)
      .sort((one, other) => one.started - other.started)
      .at(-1);
  }

  open(path: string): void {
    void this.app.commands.execute('docmanager:open', { path });
  }
}
