import { PathExt } from '@jupyterlab/coreutils';
import { Button } from '@jupyterlab/ui-components';
import { Poll } from '@lumino/polling';
import * as React from 'react';

import { COMMANDS } from '../commands';
import { PastCell } from '../model';
import { joined } from '../wording';
import type { Services } from './sidebar';

const POLL_MS = 3000;

type Props = Services & { isShown: () => boolean };

/** The past cells of the current notebook's folder. */
export function Runs({ api, commands, notebooks, isShown }: Props) {
  const [listing, setListing] = React.useState({ folder: '', cells: [] as PastCell[] });
  const [chosen, setChosen] = React.useState<number[]>([]);

  React.useEffect(() => {
    const poll = new Poll({
      name: 'hvdnb:runs',
      frequency: { interval: POLL_MS, backoff: false },
      standby: () => document.hidden || !isShown(),
      factory: async () => {
        const path = notebooks.currentWidget?.context.path;
        const folder = PathExt.dirname(path ?? '');
        // The list of clusters already says why the server does not answer.
        const cells = path ? await api.pastCells(folder).catch(() => []) : [];
        setListing({ folder, cells });
      }
    });
    return () => poll.dispose();
  }, [api, notebooks, isShown]);
  React.useEffect(() => setChosen([]), [listing.folder]);

  if (listing.cells.length === 0) {
    return <p className="hvdnb-note">No cell of this notebook&apos;s folder has trained yet.</p>;
  }
  const toggle = (id: number) =>
    setChosen(chosen.includes(id) ? chosen.filter(other => other !== id) : [...chosen, id]);
  // Unlike %load_ext, this says nothing if hvdnb is loaded already.
  const line = ['%reload_ext hvdnb\n%hvd compare', ...chosen].join(' ');
  return (
    <div className="hvdnb-runs">
      <Button
        className="hvdnb-compare jp-mod-styled"
        title={`Runs in a new cell:\n${line}`}
        onClick={() => void commands.execute(COMMANDS.runLine, { line })}
      >
        {chosen.length ? 'Compare the Chosen' : 'Compare the Latest'}
      </Button>
      {listing.cells.map(cell => (
        <label key={cell.id} className="hvdnb-run" title={cell.gist}>
          <input
            type="checkbox"
            checked={chosen.includes(cell.id)}
            onChange={() => toggle(cell.id)}
          />
          <span className="hvdnb-clipped">
            {joined(String(cell.id), cell.status !== 'finished' && cell.status, cell.results)}
          </span>
        </label>
      ))}
    </div>
  );
}
