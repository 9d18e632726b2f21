import { HTMLSelect, UseSignal } from '@jupyterlab/ui-components';
import * as React from 'react';

import { OptionView } from '../model';
import { Draft } from './draft';

const CHOICES: Record<string, string> = {
  local: 'This machine',
  ssh: 'ssh hosts',
  slurm: 'Slurm',
  pbs: 'PBS',
  kubernetes: 'Kubernetes'
};
const UNSET: Record<string, string> = { launcher: 'Automatic', profile: 'None' };

export function StartForm({ draft, replaced }: { draft: Draft; replaced: string | undefined }) {
  const fields = (areCommon: boolean) =>
    draft.fitting
      .filter(option => option.is_common === areCommon)
      .map(option => <Field key={option.name} option={option} draft={draft} />);
  return (
    <UseSignal signal={draft.changed}>
      {() => (
        <>
          <div className="hvdnb-fields">
            {fields(true)}
            <details>
              <summary>More options</summary>
              {fields(false)}
            </details>
          </div>
          <div className="hvdnb-caption hvdnb-clipped" title={replaced}>
            {replaced ? `Replaces ${replaced}` : 'The new line'}
          </div>
          <output className="hvdnb-preview" aria-label="The new line">
            {draft.verdict.line}
          </output>
          <div className="hvdnb-error" role="alert">
            {draft.verdict.error}
          </div>
        </>
      )}
    </UseSignal>
  );
}

function Field({ option, draft }: { option: OptionView; draft: Draft }) {
  const id = `hvdnb-option-${option.name}`;
  const help =
    option.help.replace(/^(Slurm|PBS|Kubernetes): |`/g, '') +
    (option.repeats ? ', one a line' : '');
  return (
    <div className="hvdnb-field">
      <label htmlFor={id}>
        <code>{option.flag}</code>
        <span>{help}</span>
      </label>
      <Control id={id} option={option} draft={draft} />
    </div>
  );
}

function Control({ id, option, draft }: { id: string; option: OptionView; draft: Draft }) {
  const { name, metavar, choices } = option;
  const value = draft.values[name] ?? '';
  const isWrong = new RegExp(`^${option.flag}[: ]`).test(draft.verdict.error ?? '');
  const shared = { id, 'aria-invalid': isWrong };
  const typed = { ...shared, placeholder: metavar, spellCheck: false, autoComplete: 'off' };
  if (!metavar) {
    return (
      <input
        {...shared}
        type="checkbox"
        checked={value === true}
        onChange={event => draft.set(name, event.target.checked)}
      />
    );
  }
  if (choices.length || name === 'profile') {
    const options = [...new Set(['', ...choices, String(value)])].map(choice => ({
      value: choice,
      label: choice ? (name === 'launcher' && CHOICES[choice]) || choice : UNSET[name] || 'Default'
    }));
    return (
      <HTMLSelect
        {...shared}
        value={String(value)}
        options={options}
        onChange={event => draft.set(name, event.target.value)}
      />
    );
  }
  if (option.repeats) {
    return (
      <textarea
        {...typed}
        rows={2}
        value={[value].flat().join('\n')}
        onChange={event => draft.set(name, event.target.value.split('\n'))}
      />
    );
  }
  return (
    <input
      {...typed}
      type="text"
      value={String(value)}
      onChange={event => draft.set(name, event.target.value)}
    />
  );
}
