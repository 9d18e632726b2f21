import { Dialog, showDialog } from '@jupyterlab/apputils';
import { PathExt } from '@jupyterlab/coreutils';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { ReactWidget } from '@jupyterlab/ui-components';
import * as React from 'react';

import type { Services } from '../panel/sidebar';
import { findStartLine, writeStartLine } from './cell';
import { Draft } from './draft';
import { StartForm } from './form';

const [CANCEL, RUN] = [0, 2];

/** Stays open until the server has passed the values as they are now. */
class StartDialog extends Dialog<void> {
  constructor(
    private readonly draft: Draft,
    notebook: string,
    replaced: string | undefined
  ) {
    const body = ReactWidget.create(<StartForm draft={draft} replaced={replaced} />);
    body.addClass('hvdnb-form');
    const verb = replaced ? 'Replace' : 'Insert';
    super({
      title: `Start Workers in ${notebook}`,
      body,
      focusNodeSelector: 'select',
      buttons: [
        Dialog.cancelButton(),
        Dialog.createButton({ label: verb, className: 'jp-mod-reject' }),
        Dialog.okButton({ label: `${verb} and Run`, actions: ['run'] })
      ]
    });
  }

  resolve(index = RUN): void {
    if (index === CANCEL) {
      super.resolve(index);
    } else {
      void this.draft.check().then(isValid => isValid && super.resolve(index));
    }
  }
}

/** Writes into the notebook that was last in front, or into a new one. */
export async function startFromForm(
  services: Services,
  notebooks: INotebookTracker
): Promise<void> {
  const { api, commands } = services;
  const current = notebooks.currentWidget;
  await current?.context.ready;
  const folder = current ? PathExt.dirname(current.context.localPath) : '';
  const replaced = current ? findStartLine(current)?.line : undefined;
  const draft = new Draft(await api.form(folder, replaced ?? ''), (values, cluster) =>
    api.check(folder, replaced ?? '', values, cluster)
  );
  void draft.check();
  const name = current?.title.label ?? 'a New Notebook';
  let shouldRun: boolean;
  // Whoever would rather keep the workers gets the form back as it was.
  do {
    const { button } = await new StartDialog(draft, name, replaced).launch();
    if (!button.accept) {
      return;
    }
    shouldRun = button.actions.includes('run');
  } while (shouldRun && current && !(await mayRun(draft, current, services)));
  const panel: NotebookPanel =
    current ?? (await commands.execute('notebook:create-new', { cwd: '/', kernelName: 'python3' }));
  await panel.context.ready;
  await commands.execute('docmanager:open', { path: panel.context.path });
  await writeStartLine(panel, draft.verdict.line, shouldRun);
}

/** Asks first if the line may cost the notebook its workers. */
async function mayRun(draft: Draft, panel: NotebookPanel, services: Services): Promise<boolean> {
  const { store, owners } = services;
  await store.fetch();
  const cluster = owners.clusterOf(panel, store.running);
  if (!cluster || (await draft.keeps(cluster.id))) {
    return true;
  }
  const consequences = cluster.keep
    ? [`With other options the notebook gets new workers. ${cluster.name} keeps running.`]
    : [
        'With other options its workers are stopped. The new ones have no variables until you run %hvd recover.',
        cluster.job && `${cluster.job} will be given up.`
      ];
  const { button } = await showDialog({
    title: `Replace ${cluster.name}?`,
    body: consequences.filter(Boolean).join(' '),
    buttons: [
      Dialog.cancelButton({ label: 'Back' }),
      Dialog.warnButton({ label: 'Replace Workers' })
    ],
    // Enter has just closed the form, and a second one must not cost the variables.
    defaultButton: 0
  });
  return button.accept;
}
