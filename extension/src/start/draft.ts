import { Signal } from '@lumino/signaling';

import { messageOf } from '../api';
import { Form, OptionView, Values, Verdict } from '../model';

const TYPING_PAUSE_MS = 150;

/** The form's values, and the server's verdict on them. */
export class Draft {
  readonly changed = new Signal<this, void>(this);
  readonly values: Values;
  verdict: Verdict = { line: '', error: null, keeps_workers: false };
  private revision = 0;
  private timer = 0;

  constructor(
    private readonly form: Form,
    private readonly ask: (values: Values, cluster?: string) => Promise<Verdict>
  ) {
    this.values = { ...form.values };
  }

  /** The options that suit the chosen launcher. A profile may choose any. */
  get fitting(): OptionView[] {
    const { options, values: written } = this.form;
    const { profile } = this.values;
    // A line with -H or --partition need not name its launcher.
    const telling = options.find(
      ({ name, launchers }) => launchers.length === 1 && name in written
    );
    const launcher = this.values.launcher || telling?.launchers[0];
    const isLauncherAsWritten = (this.values.launcher ?? '') === (written.launcher ?? '');
    return options.filter(({ name, launchers, choices }) => {
      if (isLauncherAsWritten && name in written) {
        return true;
      }
      if (name === 'profile') {
        return choices.length > 0 || Boolean(profile);
      }
      const isOpen = !launcher && (profile || (launchers.length > 1 && name in this.values));
      return !launchers.length || isOpen || launchers.includes(String(launcher));
    });
  }

  set(name: string, value: Values[string]): void {
    this.values[name] = value;
    this.revision++;
    this.changed.emit();
    window.clearTimeout(this.timer);
    this.timer = window.setTimeout(() => void this.check(), TYPING_PAUSE_MS);
  }

  /** Whether the present values are valid. */
  async check(): Promise<boolean> {
    window.clearTimeout(this.timer);
    const revision = this.revision;
    const verdict = await this.ask(this.fittingValues()).catch(error => ({
      ...this.verdict,
      error: messageOf(error)
    }));
    if (revision !== this.revision) {
      return false;
    }
    this.verdict = verdict;
    this.changed.emit();
    return !verdict.error;
  }

  /** Whether running the line is sure to leave this cluster's workers as they are. */
  async keeps(cluster: string): Promise<boolean> {
    return (await this.ask(this.fittingValues(), cluster)).keeps_workers;
  }

  private fittingValues(): Values {
    const names = this.fitting.map(({ name }) => name);
    return Object.fromEntries(Object.entries(this.values).filter(([name]) => names.includes(name)));
  }
}
