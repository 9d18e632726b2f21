import { Notification } from '@jupyterlab/apputils';
import { PathExt } from '@jupyterlab/coreutils';
import { CommandRegistry } from '@lumino/commands';

import { COMMANDS } from './commands';
import { ClusterView } from './model';
import { Owners } from './owners';
import { Store } from './store';

/** Notifies once of each cluster that fails while the page is open, or still awaits a restart. */
export function announceFailures(store: Store, owners: Owners, commands: CommandRegistry): void {
  // By the cluster's id, the notification's; or null for a failure from before this page.
  const announced = new Map<string, string | null>();
  // Those whose notification has a button that starts workers.
  const awaiting = new Set<string>();
  let isFirstList = true;

  function announce(cluster: ClusterView): string {
    const { id, name, detail } = cluster;
    const path = owners.pathOf(cluster);
    const show = () => {
      store.select(id);
      void commands.execute(COMMANDS.show);
    };
    const restart = () => void commands.execute(COMMANDS.restart, { id });
    const actions = [{ label: 'Show', callback: show }];
    const recover = cluster.shortcuts.find(({ label }) => label === 'Recover');
    if (recover && path) {
      const callback = () => void commands.execute(COMMANDS.runLine, { line: recover.line, path });
      actions.push({ label: 'Recover', callback });
    }
    if (cluster.actions.includes('restart')) {
      awaiting.add(id);
      actions.push({ label: 'Restart', callback: restart });
    }
    const whose = path ? `${name} of ${PathExt.basename(path)}` : name;
    const message = `${whose} has failed. ${detail.split('\n')[0]}`;
    return Notification.error(message, { autoClose: false, actions });
  }

  store.changed.connect(() => {
    if (!store.clusters) {
      return;
    }
    const failed = store.clusters.filter(cluster => cluster.has_failed);
    for (const [id, notification] of announced) {
      const cluster = failed.find(each => each.id === id);
      const isReplaced = cluster?.actions.length === 0 && awaiting.has(id);
      if (!cluster) {
        announced.delete(id);
      }
      if (notification && (!cluster || isReplaced)) {
        awaiting.delete(id);
        Notification.dismiss(notification);
      }
    }
    for (const cluster of failed.filter(({ id }) => !announced.has(id))) {
      const isPast = isFirstList && cluster.actions.length === 0;
      announced.set(cluster.id, isPast ? null : announce(cluster));
    }
    isFirstList = false;
  });
}
