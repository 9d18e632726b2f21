import { INotebookTracker } from '@jupyterlab/notebook';
import {
  addIcon,
  CommandToolbarButton,
  PanelWithToolbar,
  ReactWidget,
  SidePanel
} from '@jupyterlab/ui-components';
import { CommandRegistry } from '@lumino/commands';
import { AccordionPanel } from '@lumino/widgets';
import * as React from 'react';

import { Api } from '../api';
import { COMMANDS } from '../commands';
import { ringIcon } from '../icon';
import { Owners } from '../owners';
import { Store } from '../store';
import { ClusterList } from './clusters';
import { HostMap } from './hosts';
import { Log } from './log';
import { Runs } from './runs';

export interface Services {
  api: Api;
  store: Store;
  owners: Owners;
  commands: CommandRegistry;
  notebooks: INotebookTracker;
}

export class Sidebar extends SidePanel {
  private readonly store: Store;

  constructor(services: Services) {
    super();
    const { api, store, commands } = services;
    this.store = store;
    this.id = 'hvdnb-sidebar';
    this.title.icon = ringIcon;
    this.title.caption = 'Horovod Clusters';
    this.node.setAttribute('role', 'region');
    this.node.setAttribute('aria-label', this.title.caption);

    const start = new CommandToolbarButton({
      commands,
      id: COMMANDS.start,
      icon: addIcon,
      label: '',
      caption: 'Start workers'
    });
    this.addSection('Clusters', <ClusterList {...services} />).toolbar.addItem('start', start);
    const hosts = this.addSection('Hosts', <HostMap store={store} />);
    const isLogShown = () => this.isVisible && !log.isHidden;
    const log = this.addSection('Log', <Log api={api} store={store} isShown={isLogShown} />);
    const areRunsShown = () => this.isVisible && !runs.isHidden;
    const runs = this.addSection('Runs', <Runs {...services} isShown={areRunsShown} />);
    (this.content as AccordionPanel).setRelativeSizes([3, 4, 3, 2]);

    store.changed.connect(() => {
      const whose = store.selected ? ` · ${store.selected.name}` : '';
      hosts.title.label = `Hosts${whose}`;
      log.title.label = `Log${whose}`;
    });
  }

  protected onAfterShow(): void {
    this.store.setWatched(true);
  }

  protected onAfterHide(): void {
    this.store.setWatched(false);
  }

  protected onActivateRequest(): void {
    this.node.querySelector<HTMLElement>('.hvdnb-cluster input:checked, .hvdnb-start')?.focus();
  }

  private addSection(label: string, content: React.ReactElement): PanelWithToolbar {
    const section = new PanelWithToolbar();
    const body = ReactWidget.create(content);
    body.addClass('hvdnb-section-body');
    section.title.label = label;
    section.addClass('hvdnb-section');
    section.addWidget(body);
    this.addWidget(section);
    return section;
  }
}
