import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import { CommandRegistry } from '@lumino/commands';

import { Api, messageOf } from './api';
import { Action, ClusterView } from './model';
import { Store } from './store';

export const COMMANDS = {
  show: 'hvdnb:show',
  start: 'hvdnb:start',
  interrupt: 'hvdnb:interrupt',
  restart: 'hvdnb:restart',
  stop: 'hvdnb:stop',
  runLine: 'hvdnb:run-line'
} as const;

export const VERBS: Record<Action, string> = {
  interrupt: 'Interrupt',
  restart: 'Restart',
  stop: 'Stop'
};

/** Each command acts on the cluster with the argument `id`, or else on `implied()`. */
export function addActions(
  commands: CommandRegistry,
  api: Api,
  store: Store,
  implied: () => ClusterView | undefined
): void {
  const target = (id: unknown) => (id ? store.clusters?.find(each => each.id === id) : implied());
  for (const action of Object.keys(VERBS) as Action[]) {
    commands.addCommand(COMMANDS[action], {
      label: ({ id }) => {
        const cluster = target(id);
        const whose = cluster?.actions.length ? ` of ${cluster.name}` : '';
        return `${VERBS[action]} Workers${whose}${action === 'interrupt' ? '' : '…'}`;
      },
      isEnabled: ({ id }) => allows(target(id), action),
      execute: async ({ id }) => {
        if (!id) {
          // The notebook may have other workers by now. The action reports a lack of contact.
          await store.fetch().catch(() => undefined);
        }
        const cluster = target(id);
        if (cluster && allows(cluster, action) && (await confirm(action, cluster))) {
          await api.act(cluster.id, action).catch(error => report(messageOf(error)));
          store.refresh();
        }
      }
    });
  }
}

function allows(cluster: ClusterView | undefined, action: Action): boolean {
  if (cluster && action === 'interrupt') {
    // The list can be seconds old, and interrupting idle workers does nothing.
    return ['idle', 'busy', 'silent'].includes(cluster.phase);
  }
  return cluster?.actions.includes(action) ?? false;
}

/** Asks only if something would be lost. */
async function confirm(action: Action, cluster: ClusterView): Promise<boolean> {
  const hasEnded = cluster.phase === 'ended';
  if (action === 'interrupt' || (action === 'restart' && hasEnded)) {
    return true;
  }
  const hasStarted = cluster.actions.includes('restart');
  const consequences = [
    cluster.phase === 'busy' && 'The running cell will be broken off.',
    hasStarted && !hasEnded && 'All variables on the workers will be lost.',
    !hasStarted && 'The start will be cancelled.',
    action === 'stop' && cluster.job && `${cluster.job} will be given up.`
  ];
  const { button } = await showDialog({
    title: `${VERBS[action]} ${cluster.name}?`,
    body: consequences.filter(Boolean).join(' '),
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: VERBS[action] })]
  });
  return button.accept;
}

export function report(message: string): void {
  Notification.error(message, { autoClose: 10000 });
}
