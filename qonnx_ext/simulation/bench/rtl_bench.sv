// The parts of a bench around one generated module. The file NAME.txt holds a port's words, one a line, in binary.

// Gives a clock only to the module that `+top=` names. Finishes when that has delivered, or is stuck.
module bench_control #(string TOP = "", int PATIENCE = 0) (
    input any_clk, has_output, is_done,
    output clk, rst_n
);
  string chosen;
  bit is_chosen;
  int cycle = 0, idle = 0;
  initial if ($value$plusargs("top=%s", chosen)) is_chosen = chosen == TOP;
  assign clk = any_clk & is_chosen;
  assign rst_n = cycle > 20;

  always @(posedge clk) begin
    cycle <= cycle + 1;
    idle <= has_output ? 0 : idle + 1;
    if (rst_n && is_done || idle > PATIENCE) begin
      $fflush;
      $finish;
    end
  end
endmodule

// A stream has random gaps, and bursts without any.
// A weight memory repeats its words and never stalls: FINN main's MVU goes wrong if it does.
module bench_source #(string NAME = "", int WIDTH = 8, bit IS_MEMORY = 0) (
    input clk, rst_n, ready,
    output logic valid,
    output logic [WIDTH-1:0] data
);
  int file = 0, found;
  bit is_burst = 1;
  logic [WIDTH-1:0] word;

  always @(posedge clk)
    if (file == 0) file = $fopen({NAME, ".txt"}, "r");
    else if (rst_n && (!valid || ready)) begin
      found = 0;
      if ($urandom % 64 == 0) is_burst <= !is_burst;
      if (IS_MEMORY || is_burst || $urandom % 8 != 0) found = $fscanf(file, "%b", word);
      if (IS_MEMORY && found != 1) begin
        $rewind(file);
        found = $fscanf(file, "%b", word);
      end
      valid <= found == 1;
      if (found == 1) data <= word;
    end
endmodule

// Takes as many words as `+NAME=` says, and stalls at random: mostly for a cycle, and at times until queues are full.
module bench_sink #(string NAME = "", int WIDTH = 8) (
    input clk, rst_n, valid,
    input [WIDTH-1:0] data,
    output logic ready,
    output is_done
);
  int file = 0, owed, pause = 0;
  assign is_done = owed == 0;

  always @(posedge clk)
    if (file == 0) begin
      file = $fopen({NAME, ".txt"}, "w");
      if (!$value$plusargs({NAME, "=%d"}, owed)) $stop;
    end else begin
      pause <= pause > 0 ? pause - 1 : valid && $urandom % 32 == 0 ? 40 : 0;
      ready <= rst_n && pause == 0 && $urandom % 4 != 0;
      if (!is_done && valid && ready) begin
        $fdisplay(file, "%b", data);
        owed = owed - 1;
      end
    end
endmodule
