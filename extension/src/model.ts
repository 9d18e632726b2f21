// What the server tells the sidebar. hvdnb/jupyter/server/model.py defines and explains these fields.

export const FORMAT = 1;

export type Phase =
  | 'queued'
  | 'starting'
  | 'idle'
  | 'busy'
  | 'silent'
  | 'stopping'
  | 'restarting'
  | 'ended'
  | 'elsewhere';
export type Action = 'interrupt' | 'restart' | 'stop';

export interface RankView {
  rank: number;
  cpus: string;
  load: number | null;
  memory: number | null;
}

export interface SocketView {
  socket: number;
  cores: (number | null)[];
  ranks: RankView[];
}

export interface GpuView {
  name: string;
  ranks: number[];
  load: number | null;
  memory: number | null;
}

export interface HostView {
  name: string;
  sockets: SocketView[];
  gpus: GpuView[];
}

export interface OwnerView {
  name: string;
  kernel: string | null;
  path: string | null;
}

export interface Shortcut {
  label: string;
  line: string;
}

export interface ClusterView {
  id: string;
  name: string;
  phase: Phase;
  detail: string;
  has_failed: boolean;
  host: string;
  started: number;
  workers: number;
  keep: boolean;
  is_detached: boolean;
  cell: string;
  shortcuts: Shortcut[];
  job: string | null;
  seconds_left: number | null;
  owner: OwnerView | null;
  actions: Action[];
  hosts: HostView[];
}

export interface PastCell {
  id: number;
  status: string;
  gist: string;
  results: string;
}

export interface OptionView {
  name: string;
  flag: string;
  metavar: string;
  help: string;
  choices: string[];
  repeats: boolean;
  launchers: string[];
  is_common: boolean;
}

export type Values = Record<string, string | string[] | boolean>;

export interface Form {
  options: OptionView[];
  values: Values;
}

export interface Verdict {
  line: string;
  error: string | null;
  keeps_workers: boolean;
}
