import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

import { Action, ClusterView, Form, FORMAT, PastCell, Values, Verdict } from './model';

const NO_ROUTES =
  'The Jupyter server has not loaded hvdnb. Run `jupyter server extension enable hvdnb`, ' +
  'and restart the server.';

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** The server's routes. A failure's message is fit to be shown. */
export class Api {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  async clusters(): Promise<ClusterView[]> {
    return (await this.request<{ clusters: ClusterView[] }>('clusters')).clusters;
  }

  async log(id: string, source: string): Promise<string> {
    const route = `clusters/${encodeURIComponent(id)}/logs/${source}`;
    return (await this.request<{ text: string }>(route)).text;
  }

  async pastCells(folder: string): Promise<PastCell[]> {
    const route = `runs${URLExt.objectToQueryString({ folder })}`;
    return (await this.request<{ cells: PastCell[] }>(route)).cells;
  }

  async act(id: string, action: Action): Promise<void> {
    await this.request(`clusters/${encodeURIComponent(id)}/${action}`, {});
  }

  form(folder: string, line: string): Promise<Form> {
    return this.request('form/fields', { folder, line });
  }

  check(folder: string, line: string, values: Values, cluster?: string): Promise<Verdict> {
    return this.request('form/check', { folder, line, values, cluster });
  }

  private async request<T>(route: string, body?: object): Promise<T> {
    const url = `${URLExt.join(this.settings.baseUrl, 'hvdnb')}/${route}`;
    const init = body ? { method: 'POST', body: JSON.stringify(body) } : {};
    const response = await ServerConnection.makeRequest(url, init, this.settings).catch(() => {
      throw new Error('The Jupyter server does not answer.');
    });
    const answer = await response.json().catch(() => ({}));
    if (!response.ok) {
      const lacksRoutes = response.status === 404 && !answer.format;
      throw new Error(lacksRoutes ? NO_ROUTES : (answer.message ?? response.statusText));
    }
    if (answer.format !== FORMAT) {
      throw new Error('hvdnb was updated. Restart the Jupyter server, and reload this page.');
    }
    return answer;
  }
}
