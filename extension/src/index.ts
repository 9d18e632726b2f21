import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker } from '@jupyterlab/notebook';
import { IStatusBar } from '@jupyterlab/statusbar';

import { Api, messageOf } from './api';
import { addActions, COMMANDS, report } from './commands';
import { announceFailures } from './failures';
import { Owners } from './owners';
import { Sidebar } from './panel/sidebar';
import { addShortcuts } from './shortcuts';
import { startFromForm } from './start/dialog';
import { createStatusItem } from './status';
import { Store } from './store';

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null,
  statusBar: IStatusBar | null
): void {
  const { commands, shell } = app;
  const api = new Api(app.serviceManager.serverSettings);
  const store = new Store(api);
  const owners = new Owners(app, notebooks);
  const services = { api, store, owners, commands, notebooks };

  commands.addCommand(COMMANDS.show, {
    label: 'Show Clusters',
    execute: () => shell.activateById(sidebar.id)
  });
  commands.addCommand(COMMANDS.start, {
    label: 'Start Workers…',
    execute: () =>
      startFromForm(services, notebooks).then(
        () => store.select(null),
        error => report(messageOf(error))
      )
  });
  addActions(commands, api, store, () => {
    const notebook = notebooks.currentWidget;
    const isInFront = notebook && notebook === shell.currentWidget;
    return isInFront ? owners.clusterOf(notebook, store.clusters) : store.selected;
  });
  announceFailures(store, owners, commands);
  addShortcuts(commands, notebooks);
  for (const command of Object.values(COMMANDS).filter(each => each !== COMMANDS.runLine)) {
    palette?.addItem({ command, category: 'Horovod' });
  }

  const sidebar = new Sidebar(services);
  shell.add(sidebar, 'left', { rank: 250 });
  restorer?.add(sidebar, sidebar.id);
  statusBar?.registerStatusItem('hvdnb:status', {
    item: createStatusItem(store, () => void commands.execute(COMMANDS.show)),
    // Last on the left, where its changing width moves nothing else.
    align: 'left',
    rank: 1000,
    isActive: () => store.running.length > 0,
    activeStateChanged: store.changed
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'hvdnb-sidebar:plugin',
  description: 'Shows, starts and stops the clusters of hvdnb.',
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette, ILayoutRestorer, IStatusBar],
  activate
};

export default plugin;
