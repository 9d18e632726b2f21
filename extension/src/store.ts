import { Poll } from '@lumino/polling';
import { Signal } from '@lumino/signaling';
import * as React from 'react';

import { Api, messageOf } from './api';
import { ClusterView } from './model';

const WATCHED_MS = 1000;
// Enough for the status bar.
const UNWATCHED_MS = 5000;
const LONGEST_BACKOFF_MS = 20000;

/** The latest list of clusters, and which of them the sidebar shows in detail. */
export class Store {
  readonly changed = new Signal<this, void>(this);
  /** Null until the first answer. */
  clusters: ClusterView[] | null = null;
  error: string | null = null;
  private chosen: string | null = null;
  private readonly poll: Poll;

  constructor(private readonly api: Api) {
    this.poll = new Poll({
      name: 'hvdnb:clusters',
      factory: () => this.fetch(),
      frequency: { interval: UNWATCHED_MS, backoff: true, max: LONGEST_BACKOFF_MS },
      standby: 'when-hidden'
    });
  }

  get running(): ClusterView[] {
    return (this.clusters ?? []).filter(cluster => cluster.phase !== 'ended');
  }

  get selected(): ClusterView | undefined {
    const clusters = this.clusters ?? [];
    return clusters.find(({ id }) => id === this.chosen) ?? this.running.at(-1) ?? clusters[0];
  }

  select(id: string | null): void {
    this.chosen = id;
    this.changed.emit();
  }

  setWatched(isWatched: boolean): void {
    const interval = isWatched ? WATCHED_MS : UNWATCHED_MS;
    this.poll.frequency = { ...this.poll.frequency, interval };
    if (isWatched) {
      this.refresh();
    }
  }

  refresh(): void {
    void this.poll.refresh();
  }

  /** Resolves once the list is up to date, and rejects if it cannot be had. */
  async fetch(): Promise<void> {
    try {
      this.clusters = await this.api.clusters();
      this.error = null;
    } catch (error) {
      this.error = messageOf(error);
      throw error; // Makes the poll back off.
    } finally {
      this.changed.emit();
    }
  }
}

/** Renders the calling component again whenever the store changes. */
export function useStore(store: Store): void {
  const [, render] = React.useReducer((count: number) => count + 1, 0);
  React.useEffect(() => {
    const slot = () => render();
    store.changed.connect(slot);
    slot();
    return () => void store.changed.disconnect(slot);
  }, [store]);
}
