import { PathExt } from '@jupyterlab/coreutils';
import {
  Button,
  closeIcon,
  LabIcon,
  notebookIcon,
  refreshIcon,
  stopIcon
} from '@jupyterlab/ui-components';
import * as React from 'react';

import { COMMANDS, VERBS } from '../commands';
import { Action, ClusterView } from '../model';
import { useStore } from '../store';
import { joined, summary, timeLeft } from '../wording';
import type { Services } from './sidebar';

// The icons that JupyterLab has for the same actions on a kernel.
const ICONS: [Action, LabIcon][] = [
  ['interrupt', stopIcon],
  ['restart', refreshIcon],
  ['stop', closeIcon]
];
// When the notebook first warns of the time limit.
const SOON_SECONDS = 600;

type RowProps = Services & { cluster: ClusterView };

export function ClusterList(services: Services) {
  const { store, commands } = services;
  useStore(store);
  if (store.error) {
    return (
      <p className="hvdnb-note" role="alert">
        {store.error}
      </p>
    );
  }
  return (
    <>
      {store.clusters && store.running.length === 0 && (
        <div className="hvdnb-note">
          <p>No workers are running.</p>
          <Button
            className="hvdnb-start jp-mod-styled jp-mod-accept"
            onClick={() => void commands.execute(COMMANDS.start)}
          >
            Start Workers…
          </Button>
        </div>
      )}
      <ul className="hvdnb-clusters">
        {store.clusters?.map(cluster => (
          <Row key={cluster.id} cluster={cluster} {...services} />
        ))}
      </ul>
    </>
  );
}

function Row(props: RowProps) {
  const { cluster, store } = props;
  const isSelected = cluster.id === store.selected?.id;
  const endsSoon = (cluster.seconds_left ?? Infinity) < SOON_SECONDS;
  const isKept = cluster.keep && cluster.phase !== 'ended';
  const facts = joined(summary(cluster), isKept && 'kept', cluster.is_detached && 'detached');
  const hasButtons = cluster.actions.length > 0 || !['ended', 'elsewhere'].includes(cluster.phase);
  // A job in the queue has the reason for that instead.
  const job = !cluster.detail && joined(timeLeft(cluster), cluster.job);
  return (
    <li
      className="hvdnb-cluster"
      data-phase={cluster.phase}
      data-failed={cluster.has_failed}
      data-selected={isSelected}
      onClick={() => store.select(cluster.id)}
    >
      <div className="hvdnb-cluster-head">
        {/* Radio buttons bring the arrow keys with them. */}
        <input
          type="radio"
          name="hvdnb-cluster"
          aria-label={`${cluster.name}, ${facts}`}
          checked={isSelected}
          onChange={() => store.select(cluster.id)}
        />
        <span className="hvdnb-dot" />
        <span className="hvdnb-name hvdnb-clipped" title={cluster.name}>
          {cluster.name}
        </span>
        {hasButtons && <Actions {...props} />}
      </div>
      <div className="hvdnb-facts hvdnb-clipped" title={facts}>
        {facts}
      </div>
      <Owner {...props} />
      {job && (
        <div className="hvdnb-facts hvdnb-clipped" title={job} data-warning={endsSoon}>
          {job}
        </div>
      )}
      {cluster.detail && <div className="hvdnb-detail">{cluster.detail}</div>}
      {cluster.cell && <div className="hvdnb-detail hvdnb-cell">{cluster.cell}</div>}
      <Shortcuts {...props} />
    </li>
  );
}

function Actions({ cluster, commands }: RowProps) {
  return ICONS.map(([action, icon]) => {
    const isOffered = cluster.actions.includes(action);
    const label = `${VERBS[action]} ${cluster.name}`;
    return (
      // A button with `disabled` would drop the keyboard's focus as soon as it has done its job.
      <button
        key={action}
        className="hvdnb-action"
        title={label}
        aria-label={label}
        aria-disabled={!isOffered}
        onClick={() => isOffered && void commands.execute(COMMANDS[action], { id: cluster.id })}
      >
        <icon.react tag="span" />
      </button>
    );
  });
}

function Shortcuts({ cluster, commands, owners }: RowProps) {
  return cluster.shortcuts.map(({ label, line }) => (
    <button
      key={label}
      className="hvdnb-facts hvdnb-link"
      title={`Runs in a new cell:\n${line}`}
      onClick={() =>
        void commands.execute(COMMANDS.runLine, { line, path: owners.pathOf(cluster) })
      }
    >
      {label}
    </button>
  ));
}

function Owner({ cluster, owners }: RowProps) {
  const path = owners.pathOf(cluster);
  if (!path) {
    return <div className="hvdnb-facts hvdnb-clipped">{cluster.owner?.name}</div>;
  }
  return (
    <button
      className="hvdnb-facts hvdnb-link"
      title={`Open ${path}`}
      onClick={() => owners.open(path)}
    >
      <notebookIcon.react tag="span" />
      <span className="hvdnb-clipped">{PathExt.basename(path)}</span>
    </button>
  );
}
