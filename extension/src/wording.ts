import { ClusterView, Phase } from './model';

export const PHASES: Record<Phase, string> = {
  queued: 'Queued',
  starting: 'Starting',
  idle: 'Idle',
  busy: 'Busy',
  silent: 'Not answering',
  stopping: 'Stopping',
  restarting: 'Restarting',
  ended: 'Ended',
  elsewhere: 'On another host'
};

export function count(number: number, noun: string): string {
  return `${number} ${noun}${number === 1 ? '' : 's'}`;
}

export function percent(load: number | null): string {
  return load === null ? '–' : `${Math.round(100 * load)}%`;
}

export function size(bytes: number | null): string {
  if (bytes === null) {
    return '–';
  }
  const megabytes = Math.round(bytes / 2 ** 20);
  return megabytes < 1000
    ? `${megabytes} MiB`
    : `${(megabytes / 1024).toFixed(megabytes < 10000 ? 1 : 0)} GiB`;
}

export function timeLeft({ seconds_left }: ClusterView): string | null {
  if (seconds_left === null) {
    return null;
  }
  const minutes = Math.floor(seconds_left / 60);
  if (minutes >= 60) {
    return `${Math.floor(minutes / 60)} h ${minutes % 60} min left`;
  }
  return minutes >= 2 ? `${minutes} min left` : `${Math.floor(seconds_left)} s left`;
}

export function joined(...parts: (string | null | false)[]): string {
  return parts.filter(Boolean).join(' · ');
}

export function summary({ phase, has_failed, host, workers }: ClusterView): string {
  const state = phase === 'elsewhere' ? `On ${host}` : PHASES[phase];
  return joined(has_failed ? 'Failed' : state, workers > 0 && count(workers, 'worker'));
}
